//! The tracker, its pages in Chromium, the `pavane` command, and traces in Jaeger.

mod history;
mod operating;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pavane::prelude::*;
use pavane_dev::{Jaeger, free_port};
use pavane_tests::books;
use pavane_tests::http::{self, client, get, send};
use pavane_tests::load::Load;
use pavane_tests::program;
use pavane_tests::system::{CHECKOUT, System};
use serde_json::{Value, json};

use crate::support::browser::Browser;
use crate::support::{checkout, printed};

#[tokio::test(flavor = "multi_thread")]
async fn the_tracker_refuses_other_sites_other_hosts_and_other_addresses_without_a_token() {
    let mut system = System::on_sqlite();
    system.add(["tracker"]).await;
    let url = system.url("tracker", "/api/orders");
    let commands = json!({ "by": "a", "why": "b", "actions": [] });
    assert_eq!(send(client().post(&url).json(&commands)).await.status, 200);

    for (name, value) in [
        ("origin", "http://other.example"),
        ("sec-fetch-site", "same-site"),
        ("host", "rebound.example"),
    ] {
        let reply = send(client().post(&url).json(&commands).header(name, value)).await;
        assert_eq!(reply.status, 403, "{name}");
    }
    let open = program("pavane")
        .args([
            "tracker",
            "--listen",
            "0.0.0.0:0",
            "--nats",
            &system.nats_url(),
        ])
        .current_dir(system.folder())
        .output();
    assert!(printed(open.unwrap(), 1).contains("PAVANE_TRACKER_TOKEN must be set"));

    let token = "a-token-of-some-length";
    system.set_variable("PAVANE_TRACKER_TOKEN", token);
    system.launch(0);
    system.ready().await;
    let list = || client().get(system.url("tracker", "/api/sagas"));
    assert_eq!(send(list()).await.status, 401);
    assert_eq!(send(list().bearer_auth("wrong")).await.status, 401);
    assert_eq!(send(list().basic_auth("", Some(token))).await.status, 200);
    assert_eq!(get(&system.url("tracker", "/healthz")).await.status, 200);
    printed(system.pavane(&["sagas", "list"]), 0);
}
