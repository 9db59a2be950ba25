//! Charges the card at a provider, which may answer now, later or never.

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;

use super::flow::*;
use super::provider::{Answer, ChargeRequest, Provider, Refund, Webhook};
use crate::launch::Setting;

pub struct Billing<P>(pub P);

#[pavane::handlers]
impl<P: Provider> Billing<P> {
    #[step(Trip::Charge, compensate = refund, timeout = "2s", max_backoff = "5s")]
    async fn charge(&self, trip: &TripRequested, call: &Call) -> Deferred<Charged, CardDeclined> {
        let &TripRequested { cents, card, .. } = trip;
        if cents == 0 {
            return skip(Charged { cents });
        }
        let request = ChargeRequest {
            trip: call.saga_id().into(),
            key: call.idempotency_key(),
            token: call.token(),
            cents,
            card,
        };
        match self.0.charge(request).await? {
            Answer::Charged => Ok(Charged { cents }),
            Answer::Declined => reject(CardDeclined {}),
            Answer::Later => wait(),
        }
    }

    /// It also runs if the charge never answered, so it goes by the charge's key, and accepts that there may be none.
    async fn refund(&self, call: &Call) -> Result<()> {
        self.0.refund(Refund { trip: call.saga_id().into(), key: call.forward_key() }).await
    }
}

pub fn routes(billing: Service, _: &Setting) -> Router {
    let webhook = async |State(billing): State<Service>, Body(Webhook { token, cents }): Body<Webhook>| {
        billing.finish(Trip::Charge, token, Ok(Charged { cents })).await.map(Json)
    };
    Router::new().route("/webhooks/charged", post(webhook)).with_state(billing)
}
