//! The `customers` service keeps each customer's name and email address.
//!
//! It has no step in the saga. This file shows Pavane behind an ordinary HTTP resource: a write
//! that must name the version that it read, a write that is safe to repeat, and a view that serves
//! as an index by email address.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use axum::routing::{get, put};
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;
use pavane::{Error, Version};
use serde_json::{Value, json};

use super::flow::CustomerChanged;
use crate::web::{get_or_404, validate_key};

/// How long a write waits for the index to include it.
const INDEX_WAIT: Duration = Duration::from_secs(2);

/// A customer. Its key is the customer's id.
#[derive(Clone, Debug, Entity, Serialize, Deserialize)]
#[entity("customer")]
pub struct Customer {
    pub name: String,
    pub email: String,
}

/// Every customer who has ever had one email address. Its key is that address.
#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("holders")]
#[serde(transparent)]
struct AddressHolders {
    customer_ids: BTreeSet<String>,
}

pub struct Directory;

#[pavane::view("directory")]
impl Directory {
    #[on]
    fn index(
        &self,
        changed: &CustomerChanged,
        #[key(&changed.email)] holders: &mut One<AddressHolders>,
        call: &Call,
    ) -> Result<()> {
        // This is the key that `put_customer` sent the event with.
        let customer_id = call.key()?.to_owned();
        holders.or_default().customer_ids.insert(customer_id);
        Ok(())
    }
}

pub fn routes(customers: Service) -> Router {
    Router::new()
        .route("/customers/{id}", put(put_customer).get(get_customer))
        .route("/customers", get(find_by_email))
        .with_state(customers)
}

async fn get_customer(
    State(customers): State<Service>,
    Path(id): Path<String>,
) -> Result<impl IntoResponse, Error> {
    let customer = get_or_404::<Customer>(&customers, &id).await?;
    Ok(with_etag(customer.value, customer.version))
}

/// Creates a customer, or replaces the version that `If-Match` names.
async fn put_customer(
    State(customers): State<Service>,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(mut customer): Body<Customer>,
) -> Result<impl IntoResponse, Error> {
    customer.email = normalize_email(&customer.email);
    validate_email(&customer.email)?;
    let version_read = if_match(&headers)?;

    let change = move |stored: &mut One<Customer>, cx: &mut Context| {
        stored.set(customer.clone());
        let changed = CustomerChanged {
            name: customer.name.clone(),
            email: customer.email.clone(),
        };
        cx.send(stored.key(), &changed);
        Ok(customer.clone())
    };

    // With `expecting`, Pavane refuses the update if the customer has another version (412), or if
    // the customer exists and the caller named no version (428).
    let mut update = customers.update(&id, change).expecting(version_read);
    // With `request`, a repeat of the same key changes nothing, and gets the first answer again.
    if let Some(key) = header_text(&headers, "idempotency-key") {
        update = update.request(key);
    }
    let updated = update.await?;

    // A view lags behind the events. Waiting until it has seen this one lets the caller find the
    // customer by email straight away. The write stands even if the wait times out.
    let directory = customers.view("directory")?;
    let _ = tokio::time::timeout(INDEX_WAIT, directory.seen(updated.events[0])).await;

    let version = updated.version.unwrap_or_default();
    Ok(with_etag(updated.answer, version))
}

#[derive(Deserialize)]
struct ByEmail {
    email: String,
}

/// The view names everyone who has ever had the address. Each customer's own entity then says
/// whether they still have it.
async fn find_by_email(
    State(customers): State<Service>,
    Query(query): Query<ByEmail>,
) -> Result<Json<Value>, Error> {
    let email = normalize_email(&query.email);
    let directory = customers.view("directory")?;
    let candidates = match directory.get::<AddressHolders>(&email).await? {
        Some(holders) => holders.value.customer_ids,
        None => BTreeSet::new(),
    };

    let mut matches = Vec::new();
    for id in candidates {
        if let Some(customer) = customers.get::<Customer>(&id).await?
            && customer.value.email == email
        {
            matches.push(json!({ "id": id, "name": customer.value.name, "email": email }));
        }
    }
    Ok(Json(json!({ "customers": matches })))
}

fn normalize_email(email: &str) -> String {
    email.trim().to_lowercase()
}

fn validate_email(email: &str) -> Result<(), Error> {
    validate_key("email", email)?;
    if !email.contains('@') {
        let problem = "email must be an address, such as ann@example.com";
        return Err(Error::Invalid(problem.into()));
    }
    Ok(())
}

/// Answers with the customer, and with the entity's version as the `ETag`.
fn with_etag(customer: Customer, version: Version) -> impl IntoResponse {
    let etag = format!("\"{version}\"");
    ([(header::ETAG, etag)], Json(customer))
}

/// The version that the caller says it has read.
fn if_match(headers: &HeaderMap) -> Result<Option<Version>, Error> {
    let Some(etag) = header_text(headers, "if-match") else {
        return Ok(None);
    };
    let Ok(number) = etag.trim_matches('"').parse() else {
        let problem = "If-Match must be the ETag that was read";
        return Err(Error::Invalid(problem.into()));
    };
    Ok(Some(Version(number)))
}

/// A header's value. One that is not text counts as empty, so that it is refused and not ignored.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let value = headers.get(name)?;
    Some(value.to_str().unwrap_or_default().trim())
}
