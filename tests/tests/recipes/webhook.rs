//! Calls a provider that answers later, by a webhook.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use parking_lot::Mutex;
use pavane::prelude::*;
use pavane::{Error, Finish, Token};

#[derive(Event, Serialize, Deserialize)]
#[event("billing.requested")]
pub struct Invoice {
    cents: u64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("billing.charged")]
pub struct Charged {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("billing.declined")]
pub struct Declined {}

saga! {
    pub Payment(deadline = "1h") {
        Charge: Invoice => Charged | Declined;
    }
}

struct Billing {
    provider: Provider,
}

#[pavane::handlers]
impl Billing {
    #[step(Payment::Charge, compensate = refund)]
    async fn charge(&self, invoice: &Invoice, call: &Call) -> Deferred<Charged, Declined> {
        // The provider sends the token back in its webhook.
        let key = call.idempotency_key();
        self.provider
            .charge(key, invoice.cents, call.token())
            .await?;
        wait()
    }

    async fn refund(&self, call: &Call) -> Result<()> {
        self.provider.refund(call.forward_key()).await
    }
}

#[derive(Deserialize)]
struct Webhook {
    token: Token,
    is_paid: bool,
}

async fn receive_webhook(
    State(billing): State<Service>,
    Json(webhook): Json<Webhook>,
) -> Result<StatusCode, Error> {
    let result = if webhook.is_paid {
        Ok(Charged {})
    } else {
        Err(Declined {})
    };
    let finish = billing.finish(Payment::Charge, webhook.token, result);
    Ok(match finish.await? {
        Finish::Accepted | Finish::Duplicate => StatusCode::OK,
        // The saga was aborted first, so `refund` deals with the charge.
        Finish::TooLate => StatusCode::OK,
        // Pavane keeps the result, and parks it if no step comes to use it.
        Finish::Unknown => StatusCode::ACCEPTED,
        // The provider has said both "paid" and "declined".
        Finish::Conflict => StatusCode::CONFLICT,
    })
}

/// Stands in for the provider's client, and records what it is asked.
#[derive(Clone, Default)]
struct Provider {
    charges: Arc<Mutex<Vec<Charge>>>,
    refunded_keys: Arc<Mutex<BTreeSet<String>>>,
}

#[derive(Clone, Debug, PartialEq)]
struct Charge {
    key: String,
    cents: u64,
    token: Token,
}

impl Provider {
    async fn charge(&self, key: String, cents: u64, token: Token) -> Result<()> {
        self.charges.lock().push(Charge { key, cents, token });
        Ok(())
    }

    async fn refund(&self, key: String) -> Result<()> {
        self.refunded_keys.lock().insert(key);
        Ok(())
    }
}

mod tests {
    use std::time::Duration;

    use pavane::testing::{Fault, Harness};
    use pavane::{Phase, Status};

    use super::*;

    async fn start_billing(test: &Harness, provider: &Provider) -> Service {
        let provider = provider.clone();
        test.service("billing", move |service| {
            service.handle(Billing {
                provider: provider.clone(),
            })
        })
        .await
    }

    async fn post(billing: &Service, token: Token, is_paid: bool) -> StatusCode {
        let webhook = Json(Webhook { token, is_paid });
        receive_webhook(State(billing.clone()), webhook)
            .await
            .unwrap()
    }

    #[tokio::test]
    async fn a_webhook_commits_the_saga_and_a_repeated_call_has_the_same_key() {
        let test = Harness::new();
        let provider = Provider::default();
        let billing = start_billing(&test, &provider).await;
        test.inject(Payment::Charge, Phase::Forward, Fault::Repeat(1));
        test.start::<Payment>("p-1", &Invoice { cents: 700 }).await;
        test.advance(Duration::from_secs(60)).await;

        let charges = provider.charges.lock().clone();
        assert_eq!(charges, [charges[0].clone(), charges[0].clone()]);
        assert!(matches!(
            test.status::<Payment>("p-1").await,
            Status::Running
        ));

        let token = charges[0].token;
        assert_eq!(post(&billing, token, true).await, StatusCode::OK);
        assert_eq!(post(&billing, token, true).await, StatusCode::OK);
        assert_eq!(post(&billing, token, false).await, StatusCode::CONFLICT);
        assert!(test.settled::<Payment>("p-1").await.is_committed());
        assert!(provider.refunded_keys.lock().is_empty());
    }

    #[tokio::test]
    async fn a_charge_whose_webhook_is_late_is_refunded_by_its_key() {
        let test = Harness::new();
        let provider = Provider::default();
        let billing = start_billing(&test, &provider).await;

        let verdict = test.run::<Payment>("p-1", &Invoice { cents: 700 }).await;

        assert!(matches!(verdict, Verdict::Aborted(Abort::Deadline)));
        let charge = provider.charges.lock()[0].clone();
        assert!(provider.refunded_keys.lock().contains(&charge.key));
        assert_eq!(post(&billing, charge.token, true).await, StatusCode::OK);
    }
}
