//! What the gateway makes of participants' answers, and what it answers its callers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use parking_lot::Mutex;
use pavane::prelude::*;
use pavane_dev::{Process, free_port};
use pavane_tests::http::{self, client, put, send};
use pavane_tests::system::System;
use pavane_tests::{eventually, program};
use serde_json::{Value, json};

use crate::printed;
use crate::telemetry::without_certificates;

const PIN: &str = "731942865013";
/// JSON that would not survive being parsed and written again.
const ODD_JSON: &str = r#"{"z":1e999, "a":1.10,"a":"\ud800","wei":123456789012345678901234567890}"#;
const FILE: &str = r#"
listen = "127.0.0.1:PORT"

[[saga]]
kind = "job"

[[saga.step]]
name = "Work"
on = ["job.asked"]
emits = "job.done"
rejects = "job.refused"
forward = "PARTICIPANT"
compensate = "none"

[[saga.guest]]
name = "mailer"

[[saga]]
kind = "relay"

[[saga.step]]
name = "First"
on = ["relay.asked"]
emits = "relay.passed"
forward = "PARTICIPANT"
compensate = "none"
attempts = 1

[[saga.step]]
name = "Second"
on = ["relay.passed"]
emits = "relay.done"
forward = "PARTICIPANT"
compensate = "none"

[[saga]]
kind = "login"

[[saga.step]]
name = "Begin"
on = ["login.asked"]
emits = "login.begun"
forward = "echo"

[[saga.step]]
name = "Unlock"
on = ["login.begun"]
emits = "login.unlocked"

[[saga.step]]
name = "Check"
on = ["login.unlocked"]
emits = "login.checked"
rejects = "login.refused"
forward = "PARTICIPANT"
compensate = "none"
"#;

/// A gateway, and a participant that answers as the saga's id says.
struct Gateway {
    _process: Process,
    system: System,
    url: String,
    calls: Arc<Mutex<Vec<Received>>>,
}

#[derive(Clone)]
struct Received {
    at: Instant,
    headers: HeaderMap,
    body: String,
}

fn answer(body: &str, is_first: bool) -> Response {
    let Ok(call) = serde_json::from_str::<Value>(body) else {
        return ODD_JSON.into_response();
    };
    let rejected = [("Pavane-Outcome", "Rejected")];
    let echo = Json(call["events"].clone());
    match call["id"].as_str().unwrap() {
        "rejects" => (StatusCode::UNPROCESSABLE_ENTITY, rejected, echo).into_response(),
        "fails-validation" => (StatusCode::UNPROCESSABLE_ENTITY, echo).into_response(),
        "contradicts" => (StatusCode::OK, rejected, echo).into_response(),
        "later" => StatusCode::ACCEPTED.into_response(),
        "plain" => "OK".into_response(),
        "limited" if is_first => {
            (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response()
        }
        "fails-once" if is_first => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        _ => echo.into_response(),
    }
}

impl Gateway {
    async fn start() -> Self {
        Self::start_with(&[]).await
    }

    async fn start_with(variables: &[(&str, &str)]) -> Self {
        let system = System::new(1, false);
        let calls = Arc::new(Mutex::new(Vec::new()));
        let noted = calls.clone();
        let serve = async move |headers: HeaderMap, body: String| {
            let mut noted = noted.lock();
            let response = answer(&body, noted.is_empty());
            noted.push(Received {
                at: Instant::now(),
                headers,
                body,
            });
            response
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let participant = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().route("/", post(serve))).into_future());

        let port = free_port().unwrap();
        let file = system.folder().join("gateway.toml");
        std::fs::write(
            &file,
            FILE.replace("PORT", &port.to_string())
                .replace("PARTICIPANT", &participant),
        )
        .unwrap();
        let mut command = program("pavane");
        command
            .arg("gateway")
            .arg(&file)
            .env("NATS_URL", system.nats_url())
            .env("PAVANE_DATA", system.folder());
        command.env(
            "PAVANE_GATEWAY_SECRET",
            "whsec_c2l4dGVlbi1ieXRlcy1vci1tb3Jl",
        );
        without_certificates(&mut command).envs(variables.iter().copied());
        let process = Process::start(&mut command, &system.folder().join("gateway.log")).unwrap();
        let url = format!("http://127.0.0.1:{port}");
        http::until(&format!("{url}/healthz"), |_| true).await;
        Self {
            _process: process,
            system,
            url,
            calls,
        }
    }

    fn saga(&self, path: &str) -> String {
        format!("{}/sagas/{path}", self.url)
    }

    /// The announcement that the saga's work is parked.
    async fn parked(&self, id: &str) -> String {
        eventually("the call is parked", async || {
            let export = printed(self.system.pavane(&["export", "--saga", id]), 0);
            export
                .lines()
                .find(|line| line.contains("pavane.parked"))
                .map(String::from)
        })
        .await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_422_that_says_so_is_a_rejection() {
    let gateway = Gateway::start().await;
    let (_, saga) = put(&gateway.saga("job/rejects?wait=60"), json!({})).await;
    assert_eq!(
        (&saga["status"], &saga["rejection"]["event"]),
        (&json!("compensated"), &json!("job.refused"))
    );

    for (id, cause) in [
        ("fails-validation", "Pavane-Outcome: rejected"),
        ("contradicts", "must have the status 422"),
    ] {
        let uri = gateway.saga(&format!("job/{id}"));
        assert_eq!(put(&uri, json!({})).await.0, 201);
        let parked = gateway.parked(id).await;
        assert!(
            parked.contains(cause) && parked.contains("job.asked"),
            "{parked}"
        );
        assert_eq!(http::get(&uri).await.1["status"], "running");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_is_a_repeat_however_it_is_spelled() {
    let gateway = Gateway::start().await;
    let bodies = [
        (r#"{"to":"é","cents":500,"wei":100000000000000000001}"#, 201),
        (
            r#"{ "wei": 100000000000000000001, "cents": 5.0e2, "to": "\u00e9" }"#,
            200,
        ),
        (r#"{"to":"é","cents":500,"wei":100000000000000000002}"#, 409),
    ];
    for (body, status) in bodies {
        assert_eq!(
            send(client().put(gateway.saga("job/j")).body(body)).await.0,
            status,
            "{body}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_callback_and_a_cancel_are_told_what_became_of_them() {
    let gateway = Gateway::start().await;
    assert_eq!(put(&gateway.saga("job/later"), json!({})).await.0, 201);
    let call = eventually("the participant is called", async || {
        gateway.calls.lock().pop()
    })
    .await;
    let callback = serde_json::from_str::<Value>(&call.body).unwrap()["callback"]
        .as_str()
        .unwrap()
        .to_owned();
    let other_run = format!(
        "{}?run={}",
        callback.split_once('?').unwrap().0,
        uuid::Uuid::now_v7()
    );
    let results = [
        (&callback, "succeeded", 200, "accepted"),
        (&callback, "succeeded", 200, "duplicate"),
        (&callback, "rejected", 409, "conflict"),
        (&other_run, "succeeded", 202, "unknown"),
    ];
    for (uri, ending, status, result) in results {
        let answer = put(uri, json!({ ending: {} })).await;
        assert_eq!(
            (answer.0, answer.1["result"].as_str()),
            (status, Some(result)),
            "{answer:?}"
        );
    }
    for (id, status, cancellation) in [("later", 409, "too_late"), ("never", 404, "unknown")] {
        let answer = send(client().delete(gateway.saga(&format!("job/{id}")))).await;
        assert_eq!(
            (answer.0, answer.1["cancellation"].as_str()),
            (status, Some(cancellation)),
            "{answer:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_that_comes_after_an_abort_is_too_late() {
    let gateway = Gateway::start().await;
    assert_eq!(
        put(&gateway.saga("job/rejects?wait=60"), json!({})).await.1["status"],
        "compensated"
    );
    let (status, answer) = put(&gateway.saga("job/rejects/guests/mailer"), json!({})).await;
    assert_eq!((status, answer["result"].as_str()), (409, Some("too_late")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_ok_is_a_success_and_json_is_passed_on_byte_for_byte() {
    let gateway = Gateway::start().await;
    assert_eq!(
        put(&gateway.saga("relay/plain?wait=60"), json!({})).await.1["status"],
        "completed"
    );
    let second = gateway.calls.lock().pop().unwrap().body;
    assert!(
        second.contains(r#""relay.passed":{"text":"OK"}"#),
        "{second}"
    );

    let deep = format!("{}{}", "[".repeat(127), "]".repeat(127));
    for (id, request) in [("odd", ODD_JSON), ("deep", &deep)] {
        gateway.calls.lock().clear();
        let (_, saga) = send(
            client()
                .put(gateway.saga(&format!("relay/{id}?wait=60")))
                .body(request.to_owned()),
        )
        .await;
        assert_eq!(saga["status"], "completed", "{saga}");
        let calls = gateway.calls.lock();
        assert!(
            calls[0].body.contains(request) && calls[1].body.contains(ODD_JSON),
            "{}",
            calls[1].body
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_after_is_waited_for_and_uses_no_attempt() {
    let gateway = Gateway::start().await;
    assert_eq!(
        put(&gateway.saga("relay/limited?wait=60"), json!({}))
            .await
            .1["status"],
        "completed"
    );
    let calls = gateway.calls.lock();
    assert_eq!(calls[0].body, calls[1].body);
    assert!(calls[1].at - calls[0].at >= Duration::from_millis(900));
}

#[tokio::test(flavor = "multi_thread")]
async fn during_a_rotation_each_call_has_two_signatures() {
    let gateway =
        Gateway::start_with(&[("PAVANE_GATEWAY_PREVIOUS_SECRET", "the secret of last year")]).await;
    assert_eq!(
        put(&gateway.saga("job/j?wait=60"), json!({})).await.1["status"],
        "completed"
    );
    let call = gateway.calls.lock().pop().unwrap();
    let signatures = Vec::from_iter(
        call.headers["webhook-signature"]
            .to_str()
            .unwrap()
            .split(' '),
    );
    assert!(
        signatures.len() == 2 && signatures[0] != signatures[1],
        "{signatures:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn trace_context_and_baggage_reach_participants_with_or_without_a_tracer() {
    let trace = "a".repeat(32);
    for is_disabled in ["false", "true"] {
        let gateway = Gateway::start_with(&[("OTEL_SDK_DISABLED", is_disabled)]).await;
        let request = client().put(gateway.saga("relay/r?wait=60")).body("{}");
        let request = request.header("traceparent", format!("00-{trace}-{}-01", "b".repeat(16)));
        let request = request
            .header("tracestate", "z=1")
            .header("tracestate", "a=2");
        let request = request
            .header("baggage", "token=YQ==;ttl=5")
            .header("baggage", "share=5%25");
        assert_eq!(send(request).await.1["status"], "completed");
        let headers = gateway.calls.lock().pop().unwrap().headers;
        assert!(headers["traceparent"].to_str().unwrap().contains(&trace));
        assert_eq!(headers["tracestate"], "z=1,a=2");
        assert_eq!(headers["baggage"], "token=YQ==;ttl=5,share=5%25");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_follow_the_messaging_conventions_and_count_refusals() {
    let gateway = Gateway::start_with(&[("PAVANE_HTTP_MAX_BYTES", "20kB")]).await;
    assert_eq!(
        put(&gateway.saga("job/large"), json!("x".repeat(20_000)))
            .await
            .0,
        413
    );
    assert_eq!(
        put(&gateway.saga("job/fails-once?wait=60"), json!({}))
            .await
            .1["status"],
        "completed"
    );
    assert_eq!(
        put(&gateway.saga("relay/r?wait=60"), json!({})).await.1["status"],
        "completed"
    );
    let nats = r#"messaging_system="nats""#;
    let expected: [&[&str]; 4] = [
        &[
            "messaging_client_sent_messages_total{",
            nats,
            r#"messaging_operation_name="send""#,
        ],
        &[
            "messaging_client_consumed_messages_total{",
            nats,
            r#"messaging_operation_name="receive""#,
        ],
        &[
            "messaging_process_duration_seconds_count{",
            nats,
            r#"messaging_operation_name="process""#,
            "error_type=",
        ],
        &["pavane_http_refused_total{", r#"reason="too_large""#],
    ];
    let metrics = eventually("each series is there", async || {
        let metrics = client()
            .get(format!("{}/metrics", gateway.url))
            .send()
            .await
            .ok()?
            .text()
            .await
            .ok()?;
        let has = |parts: &&[&str]| {
            metrics
                .lines()
                .any(|line| parts.iter().all(|part| line.contains(part)))
        };
        expected.iter().all(has).then_some(metrics)
    })
    .await;
    assert!(
        !metrics
            .lines()
            .any(|line| line.contains(r#"outcome="ok""#) && line.contains("error_type"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_needs_ca_certificates_only_for_https() {
    let mut system = System::new(1, false);
    system.add(["tracker"]).await;
    let list = |url: String| {
        without_certificates(program("pavane").args(["sagas", "list"]))
            .env("PAVANE_TRACKER_URL", url)
            .output()
            .unwrap()
    };
    printed(list(system.url("tracker", "")), 0);
    let refused = list(system.url("tracker", "").replace("http:", "https:"));
    assert!(
        !refused.status.success()
            && String::from_utf8_lossy(&refused.stderr).contains("CA certificates")
    );
}

macro_rules! plain_events {
    ($($name:ident = $wire:literal),*) => {$(
        #[derive(Debug, Event, Serialize, Deserialize)]
        #[event($wire)]
        struct $name {}
    )*};
}

plain_events!(
    Asked = "login.asked",
    Begun = "login.begun",
    Checked = "login.checked",
    Refused = "login.refused"
);

#[derive(Event, Serialize, Deserialize)]
#[event("login.unlocked")]
struct Unlocked {
    #[event(secret)]
    pin: String,
}

saga! {
    Login {
        Begin:  Asked    => Begun;
        Unlock: Begun    => Unlocked;
        Check:  Unlocked => Checked | Refused;
    }
}

struct Vault;

#[pavane::handlers]
impl Vault {
    #[step(Login::Unlock, compensate = none)]
    fn unlock(&self) -> Outcome<Unlocked> {
        Ok(Unlocked { pin: PIN.into() })
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_that_a_participant_repeats_is_shown_nowhere() -> Result<()> {
    let gateway = Gateway::start().await;
    let vault = Service::builder("vault", gateway.system.config())
        .handle(Vault)
        .spawn()
        .await?;
    assert_eq!(
        put(&gateway.saga("login/succeeds?wait=60"), json!({}))
            .await
            .1["status"],
        "completed"
    );
    let (_, saga) = put(&gateway.saga("login/rejects?wait=60"), json!({})).await;
    assert_eq!(
        saga["rejection"]["body"],
        json!({ "login.unlocked": { "pin": "•••" } })
    );
    put(&gateway.saga("login/fails-validation"), json!({})).await;
    gateway.parked("fails-validation").await;

    assert!(printed(gateway.system.pavane(&["export", "--with-secrets"]), 0).contains(PIN));
    let export = printed(gateway.system.pavane(&["export"]), 0);
    let log = std::fs::read_to_string(gateway.system.folder().join("gateway.log"))?;
    assert!(!export.contains(PIN), "{export}");
    assert!(log.contains("422") && !log.contains(PIN), "{log}");
    Ok(vault.stop().await?)
}
