//! Arithmetic on money and stock that cannot wrap around.

use pavane::prelude::*;

/// Moves an amount from one count to another. If that is impossible, it changes neither and
/// returns a fatal failure, which makes Pavane park the work for an operator.
///
/// This check is needed even where a step's event says that the amount was held. An operator may
/// have resolved the step by hand, and then its handler never ran and there is nothing to move.
pub fn transfer(amount: u64, from: &mut u64, to: &mut u64) -> Result<()> {
    let Some(left) = from.checked_sub(amount) else {
        return fatal(format!(
            "{amount} cannot be taken from {from}: was the step resolved by hand?"
        ));
    };
    let Some(sum) = to.checked_add(amount) else {
        return fatal(format!("{amount} more than {to} is too much to count"));
    };

    *from = left;
    *to = sum;
    Ok(())
}

/// Whether the sum of these counts fits in a `u64`. If it does, no [`transfer`] between them can
/// overflow.
pub fn sum_fits(counts: &[u64]) -> bool {
    let sum: u128 = counts.iter().copied().map(u128::from).sum();
    sum <= u128::from(u64::MAX)
}
