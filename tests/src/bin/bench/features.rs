//! Benchmarks of outside calls, the gateway and the tracker.

use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Path, State};
use axum::routing::{post, put};
use pavane::prelude::*;
use pavane::{CancellationToken, Error};
use pavane_tests::http;
use pavane_tests::system::System;
use serde_json::{Map, Value, json};

use crate::measure::{self, CALLERS, median, millis, per_second, random_id, rate, serve};
use crate::work::*;

/// The tracker's pages and searches that are timed.
const TRACKER_PATHS: [&str; 15] = [
    "/",
    "/flows",
    "/parked",
    "/services",
    "/sagas",
    "/sagas/quick/order-5",
    "/sagas?q=order",
    "/sagas?q=order-1",
    "/sagas?q=order-12",
    "/sagas?q=order-1234",
    "/sagas?q=none",
    "/sagas?status=running",
    "/sagas?awaits=Check",
    "/sagas?until=30s",
    "/sagas?limit=1000",
];

/// How long it takes to make `count` outside calls that last 100 ms each.
pub async fn calls(count: usize) -> Result<Value> {
    let system = System::on_sqlite();
    let worker = spawn_worker(system.config()).await?;

    let emit_and_wait = async |calls_so_far: usize| {
        let emit = async |number| Ok(worker.emit(&Slow(number)).await?);
        rate(count, CALLERS, emit).await?;
        wait_for_count(&worker, "slow", calls_so_far).await
    };
    let mut calls_so_far = 0;
    let round = async || {
        calls_so_far += count;
        millis(emit_and_wait(calls_so_far)).await
    };
    Ok(json!({ "ms": median(round).await? }))
}

/// Compares two sagas whose one step calls the same HTTP participant. One is served by a Rust
/// service, and the other by the gateway.
pub async fn gateway(count: usize) -> Result<Value> {
    let system = System::on_sqlite();
    let participant = serve(Router::new().route("/", post(async || "7"))).await?;

    let worker = spawn_calling_worker(system.config(), &participant).await?;
    let routes = Router::new().route("/{id}", put(run_calling_saga));
    let native_url = serve(routes.with_state(worker)).await?;
    let gateway_url = start_gateway(&system, &participant).await?;

    let client = http::builder().build()?;
    let sagas_per_second = async |url: String| {
        let run_saga = async |_| {
            let url = format!("{url}/{}?wait=60", random_id());
            measure::put(&client, url, &json!(7)).await
        };
        median(async || rate(count, CALLERS, &run_saga).await).await
    };
    Ok(json!({
        "native_per_s": sagas_per_second(native_url).await?,
        "gateway_per_s": sagas_per_second(gateway_url).await?,
    }))
}

async fn run_calling_saga(
    State(worker): State<Service>,
    Path(id): Path<String>,
) -> Result<&'static str, Error> {
    let saga = worker.start::<Calling>(&id, &Job(7)).await?;
    saga.settled().await?;
    Ok("{}")
}

/// Starts a gateway in this process, and returns the URL under which it starts sagas.
async fn start_gateway(system: &System, participant: &str) -> Result<String> {
    let port = pavane_dev::free_port()?;
    let file = pavane_gateway::File::parse(&format!(
        "listen = '127.0.0.1:{port}'
        [[saga]]
        kind = 'over'
        [[saga.step]]
        name = 'Call'
        on = ['wanted']
        emits = 'called'
        forward = '{participant}'
        compensate = 'none'"
    ))?;
    let mut secrets = pavane_gateway::Secrets::default();
    secrets.signing = Some("a secret of some length".into());

    tokio::spawn(pavane_gateway::run(
        file,
        secrets,
        system.config(),
        Router::new(),
        CancellationToken::new(),
    ));
    http::until(&format!("http://127.0.0.1:{port}/healthz"), |_| true).await;
    Ok(format!("http://127.0.0.1:{port}/sagas/over"))
}

/// How fast a new tracker reads `count` settled sagas, and how long its pages take afterwards.
pub async fn tracker(count: usize) -> Result<Value> {
    let mut system = System::on_sqlite();
    let worker = spawn_worker(system.config()).await?;
    run_quick_sagas(&worker, count, |number| format!("order-{number}")).await?;
    run_quick_sagas(&worker, 1, |_| "last".into()).await?;
    let events = system.operator().await.extent().await?.messages as usize;

    let began = Instant::now();
    system.add(["tracker"]).await;
    let last_saga = system.url("tracker", "/api/sagas/quick/last");
    while http::get(&last_saga).await.status != 200 {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let events_per_second = per_second(events, began);
    let sagas_per_second = per_second(count, began);

    let mut times = Map::new();
    for path in TRACKER_PATHS {
        let url = system.url("tracker", path);
        let time = median(async || millis(load_page(&url)).await).await?;
        times.insert(path.into(), time.into());
    }
    Ok(json!({ "events_per_s": events_per_second, "sagas_per_s": sagas_per_second, "ms": times }))
}

async fn load_page(url: &str) -> Result<()> {
    let response = http::client().get(url).send().await?;
    response.error_for_status()?.bytes().await?;
    Ok(())
}
