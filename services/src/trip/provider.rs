//! A sandbox card provider. It stands for the outside world, and is reached only over HTTP.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;
use pavane::{Error, Token};
use serde_json::json;

use super::flow::Card;
use crate::launch::Setting;

pub const WEBHOOK_DELAY: Duration = Duration::from_millis(300);

#[derive(Clone, Serialize, Deserialize)]
pub struct ChargeRequest {
    pub trip: String,
    /// A repeat with the same key charges nothing more.
    pub key: String,
    /// Comes back in the webhook.
    pub token: Token,
    pub cents: u64,
    pub card: Card,
}

#[derive(Serialize, Deserialize)]
pub struct Refund {
    pub trip: String,
    pub key: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Charged,
    Declined,
    Later,
}

#[derive(Event, Serialize, Deserialize)]
#[event("provider.webhook")]
pub struct Webhook {
    pub token: Token,
    pub cents: u64,
}

/// What billing needs of a provider.
pub trait Provider: Send + Sync + 'static {
    fn charge(&self, request: ChargeRequest) -> impl Future<Output = Result<Answer>> + Send;
    fn refund(&self, refund: Refund) -> impl Future<Output = Result<()>> + Send;
}

/// One trip's charges, by key. A refund leaves a zero, so that a charge which it overtook takes nothing.
#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("ledger")]
pub struct Ledger(BTreeMap<String, u64>);

impl Ledger {
    /// `None` if no answer gets back.
    pub fn charge(&mut self, request: &ChargeRequest) -> Option<Answer> {
        let is_repeat = self.0.contains_key(&request.key);
        self.0
            .entry(request.key.clone())
            .or_insert(if request.card == Card::Declined {
                0
            } else {
                request.cents
            });
        match request.card {
            Card::Ok => Some(Answer::Charged),
            Card::Declined => Some(Answer::Declined),
            Card::Webhook => Some(Answer::Later),
            Card::LostReply => is_repeat.then_some(Answer::Charged),
            Card::Silent => None,
        }
    }

    pub fn refund(&mut self, key: &str) {
        self.0.insert(key.into(), 0);
    }

    pub fn net_cents(&self) -> u128 {
        self.0.values().copied().map(u128::from).sum()
    }
}

pub struct Client {
    http: reqwest::Client,
    url: String,
}

impl Client {
    pub fn new(url: String) -> Self {
        pavane::install_tls_provider();
        // The sandbox speaks plain HTTP, so this needs no CA certificates.
        Self {
            http: reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()
                .unwrap_or_default(),
            url,
        }
    }

    async fn post(&self, path: &str, body: &impl Serialize) -> reqwest::Result<reqwest::Response> {
        self.http
            .post(format!("{}{path}", self.url))
            .json(body)
            .send()
            .await?
            .error_for_status()
    }
}

impl Provider for Client {
    async fn charge(&self, request: ChargeRequest) -> Result<Answer> {
        Ok(self
            .post("/provider/charges", &request)
            .await?
            .json()
            .await?)
    }

    async fn refund(&self, refund: Refund) -> Result<()> {
        Ok(self.post("/provider/refunds", &refund).await.map(drop)?)
    }
}

pub struct Webhooks(pub Client);

#[pavane::handlers]
impl Webhooks {
    #[on(timer, max_backoff = "2s", attempts = 300)]
    async fn call_back(&self, webhook: &Webhook) -> Result<()> {
        Ok(self.0.post("/webhooks/charged", webhook).await.map(drop)?)
    }
}

async fn charge(
    State(provider): State<Service>,
    Body(request): Body<ChargeRequest>,
) -> Result<Response, Error> {
    let (trip, card) = (request.trip.clone(), request.card);
    let charge = move |ledger: &mut One<Ledger>, cx: &mut Context| {
        let answer = ledger.or_default().charge(&request);
        if answer == Some(Answer::Later) {
            cx.schedule(
                &request.key,
                WEBHOOK_DELAY,
                &Webhook {
                    token: request.token,
                    cents: request.cents,
                },
            );
        }
        Ok(answer)
    };
    match provider.update(&trip, charge).await?.answer {
        Some(answer) => Ok(Json(answer).into_response()),
        None if card == Card::Silent => std::future::pending().await,
        None => Ok(StatusCode::BAD_GATEWAY.into_response()),
    }
}

pub fn routes(provider: Service, _: &Setting) -> Router {
    let refund = async |State(provider): State<Service>,
                        Body(Refund { trip, key }): Body<Refund>| {
        let refund = move |ledger: &mut One<Ledger>, _: &mut Context| {
            ledger.or_default().refund(&key);
            Ok(())
        };
        provider.update(&trip, refund).await.map(drop)
    };
    let net = async |State(provider): State<Service>, Path(trip): Path<String>| {
        let cents = provider
            .get::<Ledger>(&trip)
            .await?
            .map_or(0, |ledger| ledger.value.net_cents());
        Ok::<_, Error>(Json(
            json!({ "net_cents": u64::try_from(cents).unwrap_or(u64::MAX) }),
        ))
    };
    let routes = Router::new()
        .route("/provider/charges", post(charge))
        .route("/provider/refunds", post(refund));
    routes
        .route("/provider/charges/{trip}", get(net))
        .with_state(provider)
}
