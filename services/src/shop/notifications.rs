//! The `notifications` service sends one mail for each confirmed order.
//!
//! It has no step in the saga, so the checkout neither knows of it nor waits for it. This file
//! shows reactions with `#[on]`, a local copy of another service's data, and an outside call.

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::{Error, Version};

use super::flow::*;
use crate::web::get_or_404;

/// A local copy of a customer's address, so that mail goes out while `customers` is down. Its key
/// is the customer's id.
#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("contact")]
pub struct Contact {
    pub email: String,
    /// The version that the customer had in `customers` when this copy was made.
    version: Version,
}

/// The record of an order's mail. Its key is the order's id.
#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("mail")]
pub struct Mail {
    pub to: String,
    /// How often the mail was recorded as sent. Tests check that this is 1.
    pub sent: u32,
}

pub struct Mailer;

#[pavane::handlers]
impl Mailer {
    /// Keeps the copy up to date. Outside a saga, a bare `#[key]` is the key that the event was
    /// sent with, which here is the customer's id.
    #[on]
    fn remember(&self, changed: &CustomerChanged, #[key] contact: &mut One<Contact>, call: &Call) {
        // An event carries the key and version of the entity whose change emitted it.
        let version = match call.emitter() {
            Some((_key, version)) => version,
            None => Version::default(),
        };

        // Events may arrive in any order, so one that is older than the copy is ignored.
        if let Some(known) = contact.as_ref()
            && known.version >= version
        {
            return;
        }
        contact.set(Contact {
            email: changed.email.clone(),
            version,
        });
    }

    /// An `async fn` is an outside call: it runs outside any transaction, and may run more than
    /// once. So a real mailer would pass `cx.idempotency_key()` to its provider. This one only
    /// keeps a record.
    #[on]
    async fn mail(
        &self,
        order: &OrderConfirmed,
        #[key(&order.customer)] contact: &One<Contact>,
        cx: &mut Context,
    ) {
        let recipient = match contact.as_ref() {
            Some(contact) => contact.email.clone(),
            None => order.customer.clone(),
        };

        // An outside call can only read its entities. It writes through `cx.update`, which Pavane
        // applies once, after the call has returned.
        let order_id = cx.saga_id().to_owned();
        cx.update(&order_id, move |mail: &mut One<Mail>| {
            let mail = mail.or_default();
            mail.to = recipient.clone();
            mail.sent = mail.sent.saturating_add(1);
        });
    }
}

pub fn routes(notifications: Service) -> Router {
    Router::new()
        .route("/mails/{order}", get(get_mail))
        .with_state(notifications)
}

async fn get_mail(
    State(notifications): State<Service>,
    Path(order_id): Path<String>,
) -> Result<Json<Mail>, Error> {
    let mail = get_or_404::<Mail>(&notifications, &order_id).await?;
    Ok(Json(mail.value))
}
