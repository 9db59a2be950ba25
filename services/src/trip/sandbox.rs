//! The `provider` service is a sandbox that stands in for a card provider.
//!
//! It has no step in the saga, and `billing` reaches it only over HTTP. It misbehaves in the way
//! that the [`Card`] asks for. It uses Pavane to keep its ledgers, and shows a durable timer, with
//! which it sends its webhooks.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::Body;
use serde_json::{Value, json};

use super::flow::Card;
use super::provider::{ChargeAnswer, ChargeRequest, Client, RefundRequest, Webhook};

/// How long after a charge its webhook is sent.
pub const WEBHOOK_DELAY: Duration = Duration::from_millis(300);

/// The charges of one trip. Its key is the trip's id.
#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("ledger")]
#[serde(transparent)]
pub struct Ledger {
    /// The amount that stands charged under each idempotency key.
    cents_by_key: BTreeMap<String, u64>,
}

impl Ledger {
    /// Charges the card, unless the key is already known. Returns `None` if the caller is to get
    /// no answer.
    pub fn charge(&mut self, request: &ChargeRequest) -> Option<ChargeAnswer> {
        let is_repeat = self.cents_by_key.contains_key(&request.key);
        if !is_repeat {
            let cents = match request.card {
                Card::Declined => 0,
                _ => request.cents,
            };
            self.cents_by_key.insert(request.key.clone(), cents);
        }

        match request.card {
            Card::Ok => Some(ChargeAnswer::Charged),
            Card::Declined => Some(ChargeAnswer::Declined),
            Card::Webhook => Some(ChargeAnswer::Later),
            Card::LostReply if is_repeat => Some(ChargeAnswer::Charged),
            Card::LostReply | Card::Silent => None,
        }
    }

    /// A refund may overtake its charge. So it records the key with a zero, and a charge that
    /// arrives afterwards counts as a repeat and takes nothing.
    pub fn refund(&mut self, key: &str) {
        self.cents_by_key.insert(key.to_owned(), 0);
    }

    /// What was charged, less what was refunded.
    pub fn net_cents(&self) -> u128 {
        self.cents_by_key.values().copied().map(u128::from).sum()
    }
}

pub struct Webhooks {
    pub billing: Client,
}

#[pavane::handlers]
impl Webhooks {
    /// Runs when the timer that `post_charge` set is due. Pavane retries it while `billing` is
    /// down.
    #[on(timer, max_backoff = "2s", attempts = 300)]
    async fn call_back(&self, webhook: &Webhook) -> Result<()> {
        self.billing.post("/webhooks/charged", webhook).await?;
        Ok(())
    }
}

pub fn routes(provider: Service) -> Router {
    Router::new()
        .route("/provider/charges", post(post_charge))
        .route("/provider/refunds", post(post_refund))
        .route("/provider/charges/{trip}", get(get_net_charge))
        .with_state(provider)
}

async fn post_charge(
    State(provider): State<Service>,
    Body(request): Body<ChargeRequest>,
) -> Result<Response, Error> {
    let trip = request.trip.clone();
    let card = request.card;

    let change = move |ledger: &mut One<Ledger>, cx: &mut Context| {
        let answer = ledger.or_default().charge(&request);
        if answer == Some(ChargeAnswer::Later) {
            let webhook = Webhook {
                token: request.token,
                cents: request.cents,
            };
            // The timer commits with the ledger, so it survives a restart.
            cx.schedule(&request.key, WEBHOOK_DELAY, &webhook);
        }
        Ok(answer)
    };
    let updated = provider.update(&trip, change).await?;

    match updated.answer {
        Some(answer) => Ok(Json(answer).into_response()),
        None if card == Card::Silent => std::future::pending().await,
        None => Ok(StatusCode::BAD_GATEWAY.into_response()),
    }
}

async fn post_refund(
    State(provider): State<Service>,
    Body(RefundRequest { trip, key }): Body<RefundRequest>,
) -> Result<(), Error> {
    let change = move |ledger: &mut One<Ledger>, _: &mut Context| {
        ledger.or_default().refund(&key);
        Ok(())
    };
    provider.update(&trip, change).await?;
    Ok(())
}

async fn get_net_charge(
    State(provider): State<Service>,
    Path(trip): Path<String>,
) -> Result<Json<Value>, Error> {
    let net_cents = match provider.get::<Ledger>(&trip).await? {
        Some(ledger) => u64::try_from(ledger.value.net_cents()).unwrap_or(u64::MAX),
        None => 0,
    };
    Ok(Json(json!({ "net_cents": net_cents })))
}
