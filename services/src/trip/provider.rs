//! The card provider's API as `billing` sees it: the messages, a trait, and an HTTP client.

use pavane::Token;
use pavane::prelude::*;

use super::flow::Card;

#[derive(Clone, Serialize, Deserialize)]
pub struct ChargeRequest {
    pub trip: String,
    /// The idempotency key. A repeated request with the same key charges nothing more.
    pub key: String,
    /// The provider sends this back in its webhook.
    pub token: Token,
    pub cents: u64,
    pub card: Card,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChargeAnswer {
    Charged,
    Declined,
    /// The result will come in a [`Webhook`].
    Later,
}

#[derive(Serialize, Deserialize)]
pub struct RefundRequest {
    pub trip: String,
    /// The idempotency key of the charge to take back.
    pub key: String,
}

/// Says that a card was charged. It is an event only so that the sandbox can set a timer with it.
#[derive(Event, Serialize, Deserialize)]
#[event("provider.webhook")]
pub struct Webhook {
    pub token: Token,
    pub cents: u64,
}

/// What `billing` needs of a provider.
pub trait Provider: Send + Sync + 'static {
    fn charge(&self, request: ChargeRequest) -> impl Future<Output = Result<ChargeAnswer>> + Send;
    fn refund(&self, request: RefundRequest) -> impl Future<Output = Result<()>> + Send;
}

/// Posts JSON to paths under one URL.
pub struct Client {
    http: reqwest::Client,
    url: String,
}

impl Client {
    pub fn new(url: String) -> Self {
        pavane::install_tls_provider();

        // The sandbox speaks plain HTTP, so this client needs no CA certificates.
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let http = builder.build().unwrap_or_default();
        Self { http, url }
    }

    /// Fails if the answer has a 4xx or 5xx status.
    pub async fn post(&self, path: &str, body: &impl Serialize) -> Result<reqwest::Response> {
        let url = format!("{}{path}", self.url);
        let response = self.http.post(url).json(body).send().await?;
        Ok(response.error_for_status()?)
    }
}

impl Provider for Client {
    async fn charge(&self, request: ChargeRequest) -> Result<ChargeAnswer> {
        let response = self.post("/provider/charges", &request).await?;
        Ok(response.json().await?)
    }

    async fn refund(&self, request: RefundRequest) -> Result<()> {
        self.post("/provider/refunds", &request).await?;
        Ok(())
    }
}
