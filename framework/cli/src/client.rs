//! The tracker's API.

use anyhow::{Context, Result, bail};
use pavane::protocol::{Action, Json, Precondition, Resolution};
use pavane_tracker::{Orders, Outcome};
use reqwest::{Method, RequestBuilder, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

const ORDERS_AT_ONCE: usize = 500;

pub struct Tracker {
    http: reqwest::Client,
    url: Url,
}

/// Every order is recorded with these.
#[derive(clap::Args)]
pub struct Signature {
    /// Your reason
    #[arg(long)]
    pub why: String,
    /// Your name
    #[arg(long, env = "USER", default_value = "an operator")]
    pub by: String,
}

/// How a step ended. With neither flag, a compensation, completion or reaction is done.
#[derive(clap::Args)]
pub struct Ending {
    /// It succeeded, with this event body
    #[arg(long, value_name = "JSON", value_parser = json, conflicts_with = "rejected")]
    succeeded: Option<Json>,
    /// It rejected, with this event body
    #[arg(long, value_name = "JSON", value_parser = json)]
    rejected: Option<Json>,
}

fn json(text: &str) -> serde_json::Result<Json> {
    serde_json::from_str(text)
}

impl Ending {
    pub fn resolution(&self) -> Resolution {
        self.succeeded
            .clone()
            .map(Resolution::Succeeded)
            .or(self.rejected.clone().map(Resolution::Rejected))
            .unwrap_or(Resolution::Done)
    }
}

impl Tracker {
    pub fn new(url: &str) -> Result<Self> {
        pavane::install_tls_provider();
        let url = if url.contains("://") {
            url.parse()
        } else {
            format!("http://{url}").parse()
        };
        let url: Url = url.context("the tracker's URL cannot be read")?;
        let mut http = reqwest::Client::builder().timeout(std::time::Duration::from_secs(30));
        if url.scheme() != "https" {
            // Plain HTTP works on a machine that has no CA certificates.
            http = http.tls_certs_only([]);
        }
        Ok(Self {
            http: http.build()?,
            url,
        })
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .iter_mut()
            .for_each(|segments| _ = segments.pop_if_empty().push("api").extend(path));
        std::env::var("PAVANE_TRACKER_TOKEN")
            .iter()
            .fold(self.http.request(method, url), |request, token| {
                request.bearer_auth(token.trim())
            })
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let place = || {
            format!(
                "the tracker at {} cannot be reached",
                self.url.origin().ascii_serialization()
            )
        };
        let response = request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(place)?;
        let (status, body) = (response.status(), response.bytes().await?);
        if !status.is_success() {
            let refusal = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
            bail!(
                "{}",
                refusal["error"].as_str().unwrap_or(&status.to_string())
            );
        }
        serde_json::from_slice(&body).context("the answer is not a tracker's")
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<T> {
        self.send(self.request(Method::GET, path).query(query))
            .await
    }

    pub async fn order(
        &self,
        Signature { why, by }: Signature,
        actions: Vec<(String, Action)>,
        seen: Option<Precondition>,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for actions in actions.chunks(ORDERS_AT_ONCE) {
            let orders = Orders {
                by: by.clone(),
                why: why.clone(),
                actions: actions.into(),
                seen,
            };
            outcomes.extend(
                self.send::<Vec<Outcome>>(self.request(Method::POST, &["orders"]).json(&orders))
                    .await?,
            );
        }
        Ok(outcomes)
    }
}
