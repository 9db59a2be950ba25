//! A bank whose transfers hold money, wait for a clerk, pass a pivot and send a text. Deposits come
//! from foreign streams.

use std::time::Duration;

use pavane::prelude::*;
use pavane::{Foreign, Identity, ReadFrom, ServiceBuilder, Token};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::events;

/// The key of the bank's only account.
pub const ACCOUNT: &str = "account";

events!(
    Request = "request",
    Opened = "opened",
    Held = "held",
    Approved = "approved",
    Refused = "refused",
    Wired = "wired",
    Told = "told",
    Text = "text",
    Texted = "texted",
);

saga! {
    pub Transfer {
        Open:    Request  => Opened;
        Hold:    Opened   => Held;
        Approve: Held     => Approved | Refused;
        Wire:    Approved => Wired, pivot;
        Tell:    Wired    => Told, child = Sms;
    }
}
saga! { pub Sms { Send: Text => Texted; } }

#[derive(Event, Serialize, Deserialize)]
#[event("deposit")]
pub struct Deposit {
    pub id: i64,
    pub cents: i64,
}

#[derive(Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("account")]
pub struct Account {
    pub deposited: i64,
    pub held: i64,
    pub spent: i64,
}

/// Opens each transfer, and texts the customer about it.
pub struct Teller;

#[pavane::handlers]
impl Teller {
    #[step(Transfer::Open, compensate = none)]
    fn open(&self, request: &Request) -> Outcome<Opened> {
        Ok(Opened(request.0))
    }

    #[step(Transfer::Tell, then = told)]
    fn tell(&self, wired: &Wired) -> Child<Sms, Told> {
        Ok(Text(wired.0))
    }

    fn told(&self) -> Result<Told> {
        Ok(Told(0))
    }

    #[step(Sms::Send, compensate = none, at_most_once)]
    async fn send(&self, text: &Text) -> Outcome<Texted> {
        // The text about one transfer fails. It is past the pivot and may not be tried again, so it
        // is parked.
        if text.0 == 1 {
            return Err("the provider did not answer".into());
        }
        Ok(Texted(0))
    }
}

/// The ledger's first build, for which transfers are free.
pub struct FreeTransfers;

#[pavane::handlers]
impl FreeTransfers {
    #[step(Transfer::Hold, compensate = none)]
    fn hold(&self) -> Outcome<Held> {
        Ok(Held(0))
    }
}

/// The ledger's second build, which holds a transfer's money until the verdict.
pub struct HeldTransfers;

#[pavane::handlers]
impl HeldTransfers {
    #[step(Transfer::Hold, complete = capture, compensate = release)]
    fn hold(&self, opened: &Opened, #[key(ACCOUNT)] account: &mut One<Account>) -> Outcome<Held> {
        account.or_default().held += opened.0;
        Ok(Held(opened.0))
    }

    fn capture(&self, held: &Held, #[key(ACCOUNT)] account: &mut One<Account>) {
        account.or_default().held -= held.0;
        account.or_default().spent += held.0;
    }

    fn release(&self, held: &Held, #[key(ACCOUNT)] account: &mut One<Account>) {
        account.or_default().held -= held.0;
    }
}

struct Deposits;

#[pavane::handlers]
impl Deposits {
    #[on]
    fn deposit(&self, deposit: &Deposit, #[key(ACCOUNT)] account: &mut One<Account>) {
        account.or_default().deposited += deposit.cents;
    }
}

/// What every build of the ledger does: it books the deposits of two foreign streams.
pub fn ledger(service: ServiceBuilder) -> ServiceBuilder {
    let deposits = |stream, subject| {
        Foreign::new::<Deposit>(stream, subject, Identity::Field("/id"), ReadFrom::Beginning)
    };
    service
        .handle(Deposits)
        .consume(deposits("cards", "cards.in"))
        .consume(deposits("cheques", "cheques.in"))
}

/// A transfer that waits for the clerk.
pub struct Approval {
    pub token: Token,
    pub cents: i64,
}

/// Hands each transfer to the clerk for approval, and wires those that are approved.
pub struct Desk {
    pub approvals: mpsc::UnboundedSender<Approval>,
}

#[pavane::handlers]
impl Desk {
    #[step(Transfer::Approve, compensate = none)]
    fn approve(&self, held: &Held, call: &Call) -> Deferred<Approved, Refused> {
        let _ = self.approvals.send(Approval {
            token: call.token(),
            cents: held.0,
        });
        wait()
    }

    #[step(Transfer::Wire, compensate = none)]
    async fn wire(&self, approved: &Approved) -> Outcome<Wired> {
        sleep(Duration::from_millis(200)).await;
        Ok(Wired(approved.0))
    }
}
