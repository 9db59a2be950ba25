//! The `payments` service holds an order's total on the customer's account.
//!
//! It serves the step `Charge`. Held money is spent if the saga is committed, and becomes available
//! again if the saga is aborted. This file shows the usual shape of a step: one entity, and three
//! plain functions. None of them looks out for a repeated event, since Pavane makes each take
//! effect once.

use axum::extract::{Path, State};
use axum::routing::put;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::Body;

use super::flow::*;
use crate::amounts::{sum_fits, transfer};
use crate::web::get_or_404;

/// A customer's money. Its key is the customer's id.
#[derive(Clone, Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("account")]
pub struct Account {
    pub available_cents: u64,
    pub held_cents: u64,
    pub spent_cents: u64,
}

pub struct Payments;

#[pavane::handlers]
impl Payments {
    /// Holds the money. `#[key(..)]` tells Pavane which account to load.
    ///
    /// `reject` is a business answer, which aborts the saga. An error passed on with `?` is not:
    /// Pavane retries the handler, or parks the work for an operator if the error is fatal.
    #[step(Checkout::Charge, complete = capture, compensate = release)]
    pub fn hold(
        &self,
        order: &StockReserved,
        #[key(&order.customer)] account: &mut One<Account>,
    ) -> Outcome<PaymentHeld, PaymentDeclined> {
        let Some(account) = account.as_mut() else {
            return reject(PaymentDeclined::UnknownCustomer);
        };
        let Ok(cents) = u64::try_from(order.total_cents) else {
            return reject(PaymentDeclined::InsufficientFunds);
        };
        if cents > account.available_cents {
            return reject(PaymentDeclined::InsufficientFunds);
        }

        transfer(cents, &mut account.available_cents, &mut account.held_cents)?;
        Ok(PaymentHeld {
            customer: order.customer.clone(),
            cents,
        })
    }

    /// Runs once the saga is committed, and is given the event that `hold` returned.
    pub fn capture(
        &self,
        held: &PaymentHeld,
        #[key(&held.customer)] account: &mut One<Account>,
    ) -> Result<()> {
        let account = account.existing()?;
        let cents = held.cents;
        transfer(cents, &mut account.held_cents, &mut account.spent_cents)
    }

    /// Runs if the saga is aborted after `hold` succeeded. It does not run if `hold` rejected.
    pub fn release(
        &self,
        held: &PaymentHeld,
        #[key(&held.customer)] account: &mut One<Account>,
    ) -> Result<()> {
        let account = account.existing()?;
        let cents = held.cents;
        transfer(cents, &mut account.held_cents, &mut account.available_cents)
    }
}

/// Sets how much a customer has available, and opens the account if there is none.
pub async fn set_balance(payments: &Service, customer: &str, cents: u64) -> Result<Account, Error> {
    // `update` changes an entity from outside any saga. Nothing is kept if the closure returns an
    // error.
    let change = move |account: &mut One<Account>, _: &mut Context| {
        let account = account.or_default();
        if !sum_fits(&[cents, account.held_cents, account.spent_cents]) {
            let problem = "balance_cents is too large, with what is held and spent";
            return Err(Error::Invalid(problem.to_owned()).into());
        }
        account.available_cents = cents;
        Ok(account.clone())
    };

    let updated = payments.update(customer, change).await?;
    Ok(updated.answer)
}

pub fn routes(payments: Service) -> Router {
    Router::new()
        .route("/accounts/{customer}", put(put_account).get(get_account))
        .with_state(payments)
}

#[derive(Deserialize)]
struct Balance {
    balance_cents: u64,
}

async fn put_account(
    State(payments): State<Service>,
    Path(customer): Path<String>,
    Body(balance): Body<Balance>,
) -> Result<Json<Account>, Error> {
    let account = set_balance(&payments, &customer, balance.balance_cents).await?;
    Ok(Json(account))
}

async fn get_account(
    State(payments): State<Service>,
    Path(customer): Path<String>,
) -> Result<Json<Account>, Error> {
    let account = get_or_404::<Account>(&payments, &customer).await?;
    Ok(Json(account.value))
}
