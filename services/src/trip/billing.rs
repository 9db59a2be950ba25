//! Charges the card at a provider, which may answer now, later or never.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;
use pavane::{Error, Finish};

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
        self.0
            .refund(Refund {
                trip: call.saga_id().into(),
                key: call.forward_key(),
            })
            .await
    }
}

pub fn routes(billing: Service, _: &Setting) -> Router {
    let webhook = async |State(billing): State<Service>,
                         Body(Webhook { token, cents }): Body<Webhook>| {
        let answer = billing
            .finish(Trip::Charge, token, Ok(Charged { cents }))
            .await?;
        let status = match answer {
            // After an abort the refund takes care of the charge, so the provider has nothing more to do.
            Finish::Accepted | Finish::Duplicate | Finish::TooLate => StatusCode::OK,
            // Pavane keeps the result, and parks it if no step comes to take it.
            Finish::Unknown => StatusCode::ACCEPTED,
            // The provider has said both "declined" and "charged".
            Finish::Conflict => StatusCode::CONFLICT,
        };
        Ok::<_, Error>((status, Json(answer)))
    };
    Router::new()
        .route("/webhooks/charged", post(webhook))
        .with_state(billing)
}
