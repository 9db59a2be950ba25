//! The `billing` service charges the card at a provider, which may answer now, later or never.
//!
//! It serves the step `Charge`. This file shows an outside call with an idempotency key, a step
//! that waits for a webhook, and a compensation that must cope with not knowing whether the card
//! was charged.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;
use pavane::{Error, Finish};

use super::flow::*;
use super::provider::{ChargeAnswer, ChargeRequest, Provider, RefundRequest, Webhook};

/// The fields of a type with handlers are its dependencies. The simulation passes a provider that
/// needs no network.
pub struct Billing<P> {
    pub provider: P,
}

#[pavane::handlers]
impl<P: Provider> Billing<P> {
    /// An `async fn` is an outside call. Pavane runs it again after an error, a timeout or a crash,
    /// so it passes on an idempotency key, which is the same in every attempt.
    #[step(Trip::Charge, compensate = refund, timeout = "2s", max_backoff = "5s")]
    async fn charge(&self, trip: &TripRequested, call: &Call) -> Deferred<Charged, CardDeclined> {
        let cents = trip.cents;
        if cents == 0 {
            return skip(Charged { cents });
        }

        let request = ChargeRequest {
            trip: call.saga_id().to_owned(),
            key: call.idempotency_key(),
            token: call.token(),
            cents,
            card: trip.card,
        };
        match self.provider.charge(request).await? {
            ChargeAnswer::Charged => Ok(Charged { cents }),
            ChargeAnswer::Declined => reject(CardDeclined {}),
            // The step stays open until `receive_webhook` finishes it, or the saga is aborted.
            ChargeAnswer::Later => wait(),
        }
    }

    /// Pavane also runs this if `charge` never got an answer, since the card may have been charged
    /// all the same. So it takes no `Charged` event. It names the charge by `forward_key`, which is
    /// the idempotency key that `charge` used, and the provider accepts that it may never have
    /// received that charge.
    async fn refund(&self, call: &Call) -> Result<()> {
        let request = RefundRequest {
            trip: call.saga_id().to_owned(),
            key: call.forward_key(),
        };
        self.provider.refund(request).await
    }
}

pub fn routes(billing: Service) -> Router {
    Router::new()
        .route("/webhooks/charged", post(receive_webhook))
        .with_state(billing)
}

/// Gives the waiting step its result. The token tells Pavane which saga the webhook is about.
async fn receive_webhook(
    State(billing): State<Service>,
    Body(Webhook { token, cents }): Body<Webhook>,
) -> Result<(StatusCode, Json<Finish>), Error> {
    let result = Ok(Charged { cents });
    let finish = billing.finish(Trip::Charge, token, result).await?;

    let status = match finish {
        Finish::Accepted | Finish::Duplicate => StatusCode::OK,
        // The saga was aborted, and `refund` takes the charge back. The provider need not retry.
        Finish::TooLate => StatusCode::OK,
        // Pavane keeps the result, and parks it if no step comes to take it.
        Finish::Unknown => StatusCode::ACCEPTED,
        // The provider has said both "declined" and "charged".
        Finish::Conflict => StatusCode::CONFLICT,
    };
    Ok((status, Json(finish)))
}
