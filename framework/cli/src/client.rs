//! A client of the tracker's API.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use pavane::admin::CommandOutcome;
use pavane::protocol::{Action, EventId, Name, Precondition};
use pavane_tracker::api::{CommandRequest, KindList, ParkedList, SagaDetail, SagaList, Search};
use reqwest::{Method, RequestBuilder, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::flags::Signature;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// How many actions go into one request. The tracker takes up to twice as many.
const ACTIONS_PER_REQUEST: usize = 500;

pub struct TrackerClient {
    http: reqwest::Client,
    url: Url,
    token: Option<String>,
}

impl TrackerClient {
    /// A URL without a scheme is taken to be plain HTTP.
    pub fn new(url: &str) -> Result<Self> {
        let url = if url.contains("://") {
            Url::parse(url)
        } else {
            Url::parse(&format!("http://{url}"))
        };
        let url = url.context("the tracker's URL cannot be read")?;

        pavane::install_tls_provider();
        let mut http = reqwest::Client::builder().timeout(REQUEST_TIMEOUT);
        if url.scheme() != "https" {
            // Plain HTTP has to work on a machine that has no CA certificates.
            http = http.tls_certs_only([]);
        }
        Ok(Self {
            http: http.build()?,
            url,
            token: std::env::var("PAVANE_TRACKER_TOKEN").ok(),
        })
    }

    pub async fn search(&self, search: &Search) -> Result<SagaList> {
        self.get(&["sagas"], search).await
    }

    /// The newest run of a saga.
    pub async fn saga(&self, kind: &str, id: &str) -> Result<SagaDetail> {
        self.get(&["sagas", kind, id], &()).await
    }

    /// The kinds that have a saga with this id. It fails if there is none.
    pub async fn kinds_with_id(&self, id: &str) -> Result<Vec<Name>> {
        let list: KindList = self.get(&["kinds"], &[("id", id)]).await?;
        Ok(list.kinds)
    }

    pub async fn parked(&self, cursor: Option<EventId>) -> Result<ParkedList> {
        self.get(&["parked"], &[("cursor", cursor)]).await
    }

    /// Asks each service for the action beside its name. `seen` is what the operator was shown.
    pub async fn send_commands(
        &self,
        signature: &Signature,
        actions: &[(String, Action)],
        seen: Option<Precondition>,
    ) -> Result<Vec<CommandOutcome>> {
        let mut outcomes = Vec::new();
        for actions in actions.chunks(ACTIONS_PER_REQUEST) {
            let body = CommandRequest {
                by: signature.by.clone(),
                why: signature.why.clone(),
                actions: actions.into(),
                seen,
            };
            let request = self.request(Method::POST, &["orders"]).json(&body);
            let answers: Vec<CommandOutcome> = self.send(request).await?;
            outcomes.extend(answers);
        }
        Ok(outcomes)
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> Result<T> {
        let request = self.request(Method::GET, path).query(query);
        self.send(request).await
    }

    /// `path` has the segments after `/api`, which are percent-encoded here.
    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("api").extend(path);
        }
        let request = self.http.request(method, url);
        match &self.token {
            Some(token) => request.bearer_auth(token.trim()),
            None => request,
        }
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        // The URL may hold a password, so the message names only its origin.
        let origin = self.url.origin().ascii_serialization();
        let response = request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("the tracker at {origin} cannot be reached"))?;

        let status = response.status();
        let body = response.bytes().await?;
        if !status.is_success() {
            let refusal: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            match refusal["error"].as_str() {
                Some(message) => bail!("{message}"),
                None => bail!("{status}"),
            }
        }
        serde_json::from_slice(&body).context("the answer is not a tracker's")
    }
}
