//! Signed HTTP calls to participants.

use std::collections::BTreeMap;
use std::time::SystemTime;

use pavane::dynamic::{Answer, StepDefinition};
use pavane::protocol::{Json, Name, saga_path};
use pavane::{Call, Error, ErrorKind, Failure, Payload, Phase, Result};
use reqwest::{Url, redirect};
use serde::Serialize;

use crate::reply::Reply;
use crate::signing::Signer;

/// Makes the calls of all the gateway's handlers.
pub struct Caller {
    http: reqwest::Client,
    /// The URL at which participants reach the gateway.
    gateway_url: String,
    signer: Signer,
}

/// Where the calls of one method go, and what they are about.
pub struct Target {
    pub url: Url,
    /// The kind of the saga.
    pub kind: Name,
    /// The name of the step or guest.
    pub name: Name,
    pub phase: Phase,
    /// Set for a step's forward call, which alone has a result.
    pub step: Option<StepDefinition>,
}

/// The body of a call.
#[derive(Serialize)]
struct Request<'a> {
    saga: String,
    kind: &'a str,
    id: &'a str,
    step: &'a str,
    phase: Phase,
    attempt: u32,
    forward_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    callback: Option<String>,
    events: BTreeMap<&'a str, &'a Json>,
}

impl Caller {
    /// `urls` are all that it may be asked to call.
    pub fn new(gateway_url: String, signer: Signer, urls: &[&Url]) -> Result<Self, Error> {
        pavane::install_tls_provider();
        // A redirect or a proxy would take a call to a URL that is not in the file.
        let mut builder = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .no_proxy();
        // A gateway that needs no TLS must work on a machine that has no CA certificates.
        if urls.iter().all(|url| url.scheme() != "https") {
            builder = builder.tls_certs_only([]);
        }

        let http = builder.build().map_err(|error| {
            // A failure's text includes that of the error's sources, which name the cause.
            let failure = Failure::from(error);
            let message = format!("participants cannot be called: {failure}");
            Error::new(ErrorKind::InvalidSetting, message).with_source(failure.into_boxed_error())
        })?;
        Ok(Self {
            http,
            gateway_url,
            signer,
        })
    }

    /// Makes one attempt. An error does not quote the URL, which may hold a password.
    pub async fn call(&self, target: &Target, call: &Call, events: &[Payload]) -> Result<Answer> {
        let body = serde_json::to_vec(&self.request(target, call, events))?;
        let key = call.idempotency_key();
        let time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();

        let mut request = self
            .http
            .post(target.url.clone())
            .header("content-type", "application/json")
            .header("idempotency-key", &key)
            .header("webhook-id", &key)
            .header("webhook-timestamp", time)
            .header("webhook-signature", self.signer.sign(&key, time, &body));
        for (name, value) in call.trace_headers() {
            if value.is_ascii() {
                request = request.header(name, value);
            }
        }

        let sent = request.body(body).send().await;
        let response = sent.map_err(reqwest::Error::without_url)?;
        let reply = Reply::read(response).await?;
        reply.answer(target.step.as_ref(), events)
    }

    fn request<'a>(
        &self,
        target: &'a Target,
        call: &'a Call,
        events: &'a [Payload],
    ) -> Request<'a> {
        let path = saga_path(&target.kind, call.saga_id());
        let saga_url = format!("{}{path}", self.gateway_url);
        let run = call.token();
        let mut callback = None;
        if target.step.is_some() {
            callback = Some(format!("{saga_url}/steps/{}?run={run}", target.name));
        }

        Request {
            saga: format!("{saga_url}?run={run}"),
            kind: &target.kind,
            id: call.saga_id(),
            step: &target.name,
            phase: target.phase,
            attempt: call.attempt(),
            forward_key: call.forward_key(),
            callback,
            events: events
                .iter()
                .map(|event| (event.name.as_str(), &event.body))
                .collect(),
        }
    }
}
