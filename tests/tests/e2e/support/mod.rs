//! Helpers that the tests of several files use.

pub mod browser;
pub mod credentials;
pub mod nats;

use std::process::{Command, Output};
use std::time::Duration;

use futures_util::StreamExt;
use pavane::sqlx::{PgPool, SqlitePool};
use pavane::{Pool, Service};
use pavane_tests::system::System;
use pavane_tests::{eventually, wait_until};
use serde_json::{Value, json};

/// Asserts that a command has exited with this code, and returns all that it printed.
pub fn printed(output: Output, exit_code: i32) -> String {
    let bytes = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&bytes).into_owned();
    assert_eq!(output.status.code(), Some(exit_code), "{text}");
    text
}

/// Makes a program find no CA certificates.
pub fn without_certificates(command: &mut Command) -> &mut Command {
    command
        .env("SSL_CERT_FILE", "/dev/null")
        .env("SSL_CERT_DIR", "/nonexistent")
}

/// The body of an order with one line, for the shop.
pub fn checkout(customer: &str, country: &str, sku: &str, quantity: u64) -> Value {
    json!({
        "customer": customer,
        "country": country,
        "lines": [{ "sku": sku, "quantity": quantity }],
    })
}

pub fn sqlite_pool(service: &Service) -> &SqlitePool {
    match service.pool() {
        Some(Pool::Sqlite(pool)) => pool,
        _ => panic!("{} does not use SQLite", service.name()),
    }
}

pub fn postgres_pool(service: &Service) -> &PgPool {
    match service.pool() {
        Some(Pool::Postgres(pool)) => pool,
        _ => panic!("{} does not use PostgreSQL", service.name()),
    }
}

/// Waits until every commit of the service is in its journal, and every event in the stream.
pub async fn wait_until_published(service: &Service) {
    wait_until("the outbox is empty", async || {
        let vitals = service.vitals().await;
        vitals.is_ok_and(|vitals| vitals.outbox_age == 0.0)
    })
    .await;
}

/// Waits until the service has parked something, and returns the error that it gives for that.
pub async fn first_parked_error(service: &Service) -> String {
    let first = async || service.parked(1).await.ok()?.pop();
    eventually("something is parked", first).await.error
}

/// Waits until a service's auditor has begun and finished a round.
///
/// Each round starts by asking NATS about the service's consumer, and any client may listen to such
/// questions.
pub async fn wait_for_audit(system: &System, stream: &str, consumer: &str) {
    let client = async_nats::connect(system.nats_url()).await.unwrap();
    let subject = format!("$JS.API.CONSUMER.INFO.{stream}.{consumer}");
    let questions = client.subscribe(subject).await.unwrap();

    // The service's gauges ask too, but far less often. So at least two of any four questions in a
    // row are the auditor's.
    let asked = tokio::time::timeout(Duration::from_secs(60), questions.take(4).count()).await;
    assert_eq!(
        asked.ok(),
        Some(4),
        "the auditor of {consumer} makes no rounds"
    );
}
