//! Arithmetic on money and stock that cannot wrap around.

use pavane::prelude::*;

/// Moves an amount from one count to another, or changes neither.
///
/// A step's event does not prove that the step ran, since an operator may have resolved it by hand. So what the event
/// names may not be there to move, and then the work is parked for that operator to finish.
pub fn transfer(amount: u64, from: &mut u64, to: &mut u64) -> Result<()> {
    let Some(left) = from.checked_sub(amount) else {
        return fatal(format_args!(
            "{amount} cannot be taken from {from}: was the step resolved by hand?"
        ));
    };
    let Some(sum) = to.checked_add(amount) else {
        return fatal(format_args!("{amount} more than {to} is too much to count"));
    };
    *from = left;
    *to = sum;
    Ok(())
}

/// Whether the amounts together can still be counted, so that any of them can be moved to another.
pub fn fit_together(amounts: &[u64]) -> bool {
    amounts
        .iter()
        .try_fold(0u64, |sum, &amount| sum.checked_add(amount))
        .is_some()
}
