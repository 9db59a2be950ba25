//! Holds an order's total on the customer's account.

use axum::extract::{Path, State};
use axum::routing::put;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::Body;

use super::flow::*;
use crate::amounts::{fit_together, transfer};
use crate::launch::Setting;
use crate::web::{found, require};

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
    #[step(Checkout::Charge, complete = capture, compensate = release)]
    pub fn hold(
        &self,
        order: &StockReserved,
        #[key(&order.customer)] account: &mut One<Account>,
    ) -> Outcome<PaymentHeld, PaymentDeclined> {
        let Some(account) = account.as_mut() else {
            return reject(PaymentDeclined::UnknownCustomer);
        };
        let affordable = u64::try_from(order.total_cents)
            .ok()
            .filter(|&cents| cents <= account.available_cents);
        let Some(cents) = affordable else {
            return reject(PaymentDeclined::InsufficientFunds);
        };
        transfer(cents, &mut account.available_cents, &mut account.held_cents)?;
        Ok(PaymentHeld {
            customer: order.customer.clone(),
            cents,
        })
    }

    pub fn capture(
        &self,
        held: &PaymentHeld,
        #[key(&held.customer)] account: &mut One<Account>,
    ) -> Result<()> {
        let account = account.existing()?;
        transfer(
            held.cents,
            &mut account.held_cents,
            &mut account.spent_cents,
        )
    }

    pub fn release(
        &self,
        held: &PaymentHeld,
        #[key(&held.customer)] account: &mut One<Account>,
    ) -> Result<()> {
        let account = account.existing()?;
        transfer(
            held.cents,
            &mut account.held_cents,
            &mut account.available_cents,
        )
    }
}

/// Sets how much a customer has available.
pub async fn fund(payments: &Service, customer: &str, cents: u64) -> Result<Account, Error> {
    let change = move |account: &mut One<Account>, _: &mut Context| {
        let account = account.or_default();
        let fits = fit_together(&[cents, account.held_cents, account.spent_cents]);
        require(
            fits,
            "balance_cents is too large, with what is held and spent",
        )?;
        account.available_cents = cents;
        Ok(account.clone())
    };
    Ok(payments.update(customer, change).await?.answer)
}

#[derive(Deserialize)]
struct Balance {
    balance_cents: u64,
}

pub fn routes(payments: Service, _: &Setting) -> Router {
    type Payments = State<Service>;
    let set =
        async |State(payments): Payments, Path(customer): Path<String>, Body(it): Body<Balance>| {
            fund(&payments, &customer, it.balance_cents).await.map(Json)
        };
    let show = async |State(payments): Payments, Path(customer): Path<String>| {
        found::<Account>(&payments, &customer)
            .await
            .map(|it| Json(it.value))
    };
    Router::new()
        .route("/accounts/{customer}", put(set).get(show))
        .with_state(payments)
}
