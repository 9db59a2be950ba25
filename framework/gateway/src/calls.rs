//! The gateway's handlers: signed calls to participants' URLs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use pavane::__private::{
    Answer, Method, Mode, Payload, Prepared, Registry, Serves, Spec, StepInfo,
};
use pavane::protocol::{Json, Phase, saga_path};
use pavane::{Call, Error, Failure, Handlers, Result};
use reqwest::{Url, redirect};
use serde::Serialize;

use crate::file::{Participant, Saga};
use crate::reply::{Reply, following};
use crate::signing::Signer;
use pavane::ErrorKind;

pub struct Caller {
    http: reqwest::Client,
    gateway: String,
    signer: Signer,
}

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

/// Where a call goes, and what it is about.
struct Target {
    url: Url,
    kind: &'static str,
    name: String,
    phase: Phase,
    /// For a step's forward call.
    step: Option<&'static StepInfo>,
}

impl Caller {
    /// Unless it `uses_tls`, it works on a machine that has no CA certificates.
    pub fn new(gateway: String, signer: Signer, uses_tls: bool) -> Result<Arc<Self>, Error> {
        pavane::install_tls_provider();
        // A redirect or a proxy would take a call to a URL that is not in the file.
        let mut http = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .no_proxy();
        if !uses_tls {
            http = http.tls_certs_only([]);
        }
        let refuse = |error| {
            Error::new(
                ErrorKind::InvalidSetting,
                format!("participants cannot be called: {}", Failure::from(error)),
            )
        };
        Ok(Arc::new(Self {
            http: http.build().map_err(refuse)?,
            gateway,
            signer,
        }))
    }

    async fn call(&self, target: &Target, call: &Call, payloads: &[Payload]) -> Result<Answer> {
        let (uri, run) = (
            self.gateway.clone() + &saga_path(target.kind, call.saga_id()),
            call.token(),
        );
        let body = serde_json::to_vec(&Request {
            saga: format!("{uri}?run={run}"),
            kind: target.kind,
            id: call.saga_id(),
            step: &target.name,
            phase: target.phase,
            attempt: call.attempt(),
            forward_key: call.forward_key(),
            callback: target
                .step
                .map(|_| format!("{uri}/steps/{}?run={run}", target.name)),
            events: payloads
                .iter()
                .map(|event| (event.name.as_str(), &event.body))
                .collect(),
        })?;
        let (key, time) = (
            call.idempotency_key(),
            SystemTime::UNIX_EPOCH.elapsed()?.as_secs(),
        );
        let signature = self.signer.sign(&key, time, &body);
        let headers = [
            ("content-type", "application/json".into()),
            ("idempotency-key", key.clone()),
            ("webhook-id", key),
            ("webhook-timestamp", time.to_string()),
            ("webhook-signature", signature),
        ];
        let headers = headers
            .iter()
            .map(|(name, value): &(_, String)| (*name, value.as_str()))
            .chain(call.trace_headers().filter(|(_, value)| value.is_ascii()));
        let request = headers.fold(
            self.http.post(target.url.clone()),
            |request, (name, value)| request.header(name, value),
        );
        let response = request
            .body(body)
            .send()
            .await
            .map_err(reqwest::Error::without_url)?;
        Reply::read(response).await?.answer(target.step, payloads)
    }
}

pub struct Participants {
    pub sagas: Arc<[Saga]>,
    pub caller: Arc<Caller>,
}

impl Participants {
    fn method(&self, target: Target, reads: Vec<&'static str>) -> Method {
        let (caller, target) = (self.caller.clone(), Arc::new(target));
        Method::new(Mode::Outside, reads, move |_, payloads| {
            let (caller, target, payloads) = (caller.clone(), target.clone(), Vec::from(payloads));
            Ok(Prepared::new(Vec::new(), move |cx, _| {
                Box::pin(async move { caller.call(&target, cx, &payloads).await })
            }))
        })
    }

    /// `step` is `None` for a guest.
    fn spec(
        &self,
        serves: Serves,
        (kind, name): (&'static str, &str),
        step: Option<&'static StepInfo>,
        reads: Vec<&'static str>,
        it: &Participant,
    ) -> Spec {
        let call = |url: &Option<Url>, phase, step| {
            url.clone().map(|url| {
                self.method(
                    Target {
                        url,
                        kind,
                        name: name.into(),
                        phase,
                        step,
                    },
                    reads.clone(),
                )
            })
        };
        let echo = Method::new(Mode::Plain, reads.clone(), move |_, payloads| {
            let trigger = step.and_then(|step| {
                Some((
                    step,
                    payloads
                        .iter()
                        .find(|event| event.name == step.triggers[0].name)?,
                ))
            });
            let answer = trigger.map_or(Answer::Done, |(step, trigger)| {
                Answer::Succeeded(following(&step.output, trigger.body.clone(), payloads))
            });
            Ok(Prepared::new(Vec::new(), move |_, _| {
                Box::pin(async move { Ok(answer) })
            }))
        });
        let (complete, compensate) = (
            call(&it.complete, Phase::Complete, None),
            call(&it.compensate, Phase::Compensate, None),
        );
        Spec {
            policy: it.policy,
            complete,
            compensate,
            ..Spec::new(
                serves,
                None,
                call(&it.forward, Phase::Forward, step).unwrap_or(echo),
            )
        }
    }
}

impl Handlers for Participants {
    fn register(self: Arc<Self>, registry: &mut Registry) {
        for Saga {
            info: saga,
            steps,
            guests,
        } in self.sagas.iter()
        {
            for (index, participant) in steps {
                let (step, serves) = (
                    saga.step(*index),
                    Serves::Step {
                        saga,
                        index: *index,
                        may_wait: true,
                    },
                );
                let reads = step
                    .triggers
                    .iter()
                    .chain([&step.output])
                    .map(|event| event.name)
                    .collect();
                registry.add(self.spec(
                    serves,
                    (saga.kind, &saga.plan().step(*index).name),
                    Some(step),
                    reads,
                    participant,
                ));
            }
            for (name, joined, participant) in guests {
                let spec = self.spec(
                    Serves::Guest(saga, *joined),
                    (saga.kind, name),
                    None,
                    vec![joined.name],
                    participant,
                );
                registry.add(Spec {
                    name: Some(name),
                    ..spec
                });
            }
        }
    }
}
