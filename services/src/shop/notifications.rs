//! Sends one mail for each confirmed order. No plan names this service: it only reacts.

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use pavane::Version;
use pavane::prelude::*;

use super::flow::*;
use crate::launch::Setting;
use crate::web::found;

/// A local copy of a customer's address, so that mail goes out while `customers` is down.
#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("contact")]
pub struct Contact {
    pub email: String,
    version: Version,
}

#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("mail")]
pub struct Mail {
    pub to: String,
    pub sent: u32,
}

pub struct Mailer;

#[pavane::handlers]
impl Mailer {
    /// Events may come in any order, so one that is older than the copy is dropped.
    #[on]
    fn remember(&self, changed: &CustomerChanged, #[key] contact: &mut One<Contact>, call: &Call) {
        let version = call
            .emitter()
            .map(|(_, version)| version)
            .unwrap_or_default();
        if contact.as_ref().is_none_or(|known| known.version < version) {
            contact.set(Contact {
                email: changed.email.clone(),
                version,
            });
        }
    }

    /// A real mailer would pass `cx.idempotency_key()` to its provider. This one only keeps a record.
    #[on]
    async fn mail(
        &self,
        order: &OrderConfirmed,
        #[key(&order.customer)] contact: &One<Contact>,
        cx: &mut Context,
    ) {
        let to = contact
            .as_ref()
            .map_or(&order.customer, |contact| &contact.email)
            .clone();
        let order = cx.saga_id().to_owned();
        cx.update(&order, move |mail: &mut One<Mail>| {
            let mail = mail.or_default();
            mail.to = to.clone();
            mail.sent = mail.sent.saturating_add(1);
        });
    }
}

pub fn routes(notifications: Service, _: &Setting) -> Router {
    let show = async |State(service): State<Service>, Path(order): Path<String>| {
        found::<Mail>(&service, &order)
            .await
            .map(|it| Json(it.value))
    };
    Router::new()
        .route("/mails/{order}", get(show))
        .with_state(notifications)
}
