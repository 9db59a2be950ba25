//! JSON over HTTP, in one call.

use std::sync::LazyLock;
use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use serde_json::Value;

/// A client that keeps no connection, and so can be used from any runtime.
pub fn client() -> &'static Client {
    static CLIENT: LazyLock<Client> =
        LazyLock::new(|| builder().pool_max_idle_per_host(0).build().unwrap());
    &CLIENT
}

pub fn builder() -> reqwest::ClientBuilder {
    pavane::install_tls_provider();
    Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(70))
}

/// The status and body. The status is 0 if there was no answer.
pub async fn send(request: RequestBuilder) -> (u16, Value) {
    match request.send().await {
        Ok(response) => (
            response.status().as_u16(),
            response.json().await.unwrap_or_default(),
        ),
        Err(_) => (0, Value::Null),
    }
}

pub async fn get(url: &str) -> (u16, Value) {
    send(client().get(url)).await
}

pub async fn put(url: &str, body: Value) -> (u16, Value) {
    send(client().put(url).json(&body)).await
}

/// Waits until the answer to a GET passes a check.
pub async fn until(url: &str, passes: impl Fn(&Value) -> bool) -> Value {
    crate::eventually(&format!("{url} passes its check"), async || {
        Some(get(url).await).filter(|(status, body)| *status == 200 && passes(body))
    })
    .await
    .1
}
