//! What the gateway makes of participants' answers, and what it answers its callers.

mod outcomes;
mod secrets;
mod telemetry;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use parking_lot::Mutex;
use pavane::prelude::*;
use pavane_dev::{Process, free_port};
use pavane_tests::http::Reply;
use pavane_tests::http::{self, client, put, send};
use pavane_tests::system::System;
use pavane_tests::{eventually, program};
use serde_json::{Value, json};

use crate::support::{printed, without_certificates};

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

/// A call that the participant has received.
#[derive(Clone)]
struct Received {
    at: Instant,
    headers: HeaderMap,
    body: String,
}

fn participants_answer(body: &str, is_first: bool) -> Response {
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
        let system = System::on_sqlite();
        let calls = Arc::new(Mutex::new(Vec::new()));
        let received = calls.clone();
        let serve = async move |headers: HeaderMap, body: String| {
            let mut received = received.lock();
            let response = participants_answer(&body, received.is_empty());
            received.push(Received {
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

    /// Waits until the saga's work is parked, and returns the announcement of that.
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
