//! The wallet service. It keeps each customer's balance, and pays for seats.

use pavane::prelude::*;

use crate::flow::{Booking, Paid, SeatHeld, TooPoor};

#[derive(Entity, Serialize, Deserialize)]
#[entity("balance")]
pub struct Balance {
    pub cents: u64,
}

pub struct Wallet;

#[pavane::handlers]
impl Wallet {
    #[step(Booking::Pay, compensate = refund)]
    fn pay(
        &self,
        held: &SeatHeld,
        #[key(&held.customer)] balance: &mut One<Balance>,
    ) -> Outcome<Paid, TooPoor> {
        let Some(balance) = balance.as_mut() else {
            return reject(TooPoor {});
        };
        let Some(left) = balance.cents.checked_sub(held.cents) else {
            return reject(TooPoor {});
        };
        balance.cents = left;
        Ok(Paid {})
    }

    /// Even the last step needs a compensation, because the deadline may pass just after it ran.
    fn refund(
        &self,
        held: &SeatHeld,
        #[key(&held.customer)] balance: &mut One<Balance>,
    ) -> Result<()> {
        let balance = balance.existing()?;
        let Some(sum) = balance.cents.checked_add(held.cents) else {
            return fatal("the balance would be too large");
        };
        balance.cents = sum;
        Ok(())
    }
}

/// Opens an account, unless the customer has one. `update` changes an entity outside any saga.
pub async fn open(wallet: &Service, customer: &str, cents: u64) -> Result<()> {
    let open_if_missing = move |balance: &mut One<Balance>, _: &mut Context| {
        if balance.is_none() {
            balance.set(Balance { cents });
        }
        Ok(())
    };
    wallet.update(customer, open_if_missing).await?;
    Ok(())
}
