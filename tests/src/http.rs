//! JSON over HTTP, in one call.

use std::sync::LazyLock;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, RequestBuilder};
use serde_json::Value;

use crate::eventually;

/// The status of a [`Reply`] to a request that failed or timed out.
pub const NO_ANSWER: u16 = 0;

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// The HTTP status, or [`NO_ANSWER`].
    pub status: u16,
    /// This is null if the body is not JSON.
    pub body: Value,
}

/// A client that keeps no connection, and so can be used from any runtime.
pub fn client() -> &'static Client {
    static CLIENT: LazyLock<Client> =
        LazyLock::new(|| builder().pool_max_idle_per_host(0).build().unwrap());
    &CLIENT
}

/// The builder of a client whose timeout outlasts a request with `?wait=60`.
pub fn builder() -> ClientBuilder {
    pavane::install_tls_provider();
    Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(70))
}

pub async fn send(request: RequestBuilder) -> Reply {
    match request.send().await {
        Ok(response) => Reply {
            status: response.status().as_u16(),
            body: response.json().await.unwrap_or_default(),
        },
        Err(_) => Reply {
            status: NO_ANSWER,
            body: Value::Null,
        },
    }
}

pub async fn get(url: &str) -> Reply {
    send(client().get(url)).await
}

pub async fn put(url: &str, body: Value) -> Reply {
    send(client().put(url).json(&body)).await
}

/// The body of a page that is not JSON, or `None` if there was no answer.
pub async fn get_text(url: &str) -> Option<String> {
    let response = client().get(url).send().await.ok()?;
    response.text().await.ok()
}

/// Repeats a GET until it is answered with 200 and a body that passes the check, and returns that
/// body.
pub async fn until(url: &str, passes: impl Fn(&Value) -> bool) -> Value {
    eventually(&format!("{url} passes its check"), async || {
        let reply = get(url).await;
        if reply.status == 200 && passes(&reply.body) {
            Some(reply.body)
        } else {
            None
        }
    })
    .await
}
