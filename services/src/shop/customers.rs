//! Customers, with writes that must say which version they read, and a look-up by email.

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
use serde_json::json;

use super::flow::CustomerChanged;
use crate::launch::Setting;
use crate::web::{found, require, require_id};

#[derive(Clone, Debug, Entity, Serialize, Deserialize)]
#[entity("customer")]
pub struct Customer {
    pub name: String,
    pub email: String,
}

/// The customers who have ever had an address.
#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("holders")]
struct Holders(BTreeSet<String>);

pub struct Directory;

#[pavane::view("directory")]
impl Directory {
    #[on]
    fn index(
        &self,
        changed: &CustomerChanged,
        #[key(&changed.email)] holders: &mut One<Holders>,
        call: &Call,
    ) -> Result<()> {
        holders.or_default().0.insert(call.key()?.into());
        Ok(())
    }
}

pub fn routes(customers: Service, _: &Setting) -> Router {
    Router::new()
        .route("/customers/{id}", put(write).get(show))
        .route("/customers", get(by_email))
        .with_state(customers)
}

fn tagged(customer: Customer, version: Version) -> impl IntoResponse {
    ([(header::ETAG, format!("\"{version}\""))], Json(customer))
}

async fn show(
    State(customers): State<Service>,
    Path(id): Path<String>,
) -> Result<impl IntoResponse, Error> {
    found::<Customer>(&customers, &id)
        .await
        .map(|found| tagged(found.value, found.version))
}

async fn write(
    State(customers): State<Service>,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(mut new): Body<Customer>,
) -> Result<impl IntoResponse, Error> {
    new.email = new.email.trim().to_lowercase();
    require_id("email", &new.email)?;
    require(
        new.email.contains('@'),
        "email must be an address, such as ann@example.com",
    )?;
    let text = |name: &str| {
        headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default().trim())
    };
    let read = text("if-match")
        .map(|tag| tag.trim_matches('"').parse().map(Version))
        .transpose();
    let read =
        read.map_err(|_| Error::Invalid("If-Match must be the ETag that was read".into()))?;

    let change = move |customer: &mut One<Customer>, cx: &mut Context| {
        customer.set(new.clone());
        cx.send(
            customer.key(),
            &CustomerChanged {
                name: new.name.clone(),
                email: new.email.clone(),
            },
        );
        Ok(new.clone())
    };
    let update = customers.update(&id, change).expecting(read);
    let updated = text("idempotency-key")
        .into_iter()
        .fold(update, |update, key| update.request(key))
        .await?;
    // Waiting for the view lets the caller find the customer by email straight away.
    let _ = tokio::time::timeout(
        Duration::from_secs(2),
        customers.view("directory")?.seen(updated.events[0]),
    )
    .await;
    Ok(tagged(updated.answer, updated.version.unwrap_or_default()))
}

#[derive(Deserialize)]
struct ByEmail {
    email: String,
}

/// Two steps: the view names the candidates, and their entities say who has the address now.
async fn by_email(
    State(customers): State<Service>,
    Query(wanted): Query<ByEmail>,
) -> Result<impl IntoResponse, Error> {
    let (email, mut matches) = (wanted.email.trim().to_lowercase(), Vec::new());
    for id in customers
        .view("directory")?
        .get::<Holders>(&email)
        .await?
        .map(|holders| holders.value.0)
        .unwrap_or_default()
    {
        let customer = customers
            .get::<Customer>(&id)
            .await?
            .filter(|customer| customer.value.email == email);
        matches.extend(
            customer
                .map(|customer| json!({ "id": id, "name": customer.value.name, "email": email })),
        );
    }
    Ok(Json(json!({ "customers": matches })))
}
