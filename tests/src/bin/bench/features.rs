//! Outside calls, the gateway and the tracker.

use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::routing::{post, put};
use pavane::CancellationToken;
use pavane::prelude::*;
use pavane_tests::http;
use pavane_tests::system::System;
use serde_json::{Map, Value, json};

use crate::measure::{self, CALLERS, id, median, millis, per_second, rate, serve};
use crate::work::*;

pub async fn calls(count: usize) -> Result<Value> {
    let system = System::new(1, false);
    let (service, mut all) = (worker(system.config(), "").await?, 0);
    let round = async || {
        all += count;
        millis(async {
            rate(count, CALLERS, async |number| {
                Ok(service.emit(&Slow(number)).await?)
            })
            .await?;
            counted(&service, "slow", all).await
        })
        .await
    };
    Ok(json!({ "ms": median(round).await? }))
}

pub async fn gateway(count: usize) -> Result<Value> {
    let (system, port, client) = (
        System::new(1, false),
        pavane_dev::free_port()?,
        http::builder().build()?,
    );
    let participant = serve(axum::Router::new().route("/", post(async || "7"))).await?;
    let start = async |State(service): State<Service>, Path(id): Path<String>| {
        service
            .start::<Calling>(&id, &Job(7))
            .await?
            .settled()
            .await
            .map(|_| "{}")
    };
    let native = axum::Router::new()
        .route("/{id}", put(start))
        .with_state(worker(system.config(), &participant).await?);
    let native = serve(native).await?;

    let step = format!(
        "name = 'Call'\non = ['wanted']\nemits = 'called'\nforward = '{participant}'\ncompensate = 'none'"
    );
    let file =
        format!("listen = '127.0.0.1:{port}'\n[[saga]]\nkind = 'over'\n[[saga.step]]\n{step}");
    let (file, mut secrets) = (
        pavane_gateway::File::parse(&file)?,
        pavane_gateway::Secrets::default(),
    );
    secrets.signing = Some("a secret of some length".into());
    tokio::spawn(pavane_gateway::run(
        file,
        secrets,
        system.config(),
        axum::Router::new(),
        CancellationToken::new(),
    ));
    http::until(&format!("http://127.0.0.1:{port}/healthz"), |_| true).await;

    let load = async |url: String| {
        let one =
            async |_| measure::put(&client, format!("{url}/{}?wait=60", id()), &json!(7)).await;
        median(async || rate(count, CALLERS, &one).await).await
    };
    let gateway = format!("http://127.0.0.1:{port}/sagas/over");
    Ok(json!({ "native_per_s": load(native).await?, "gateway_per_s": load(gateway).await? }))
}

pub async fn tracker(count: usize) -> Result<Value> {
    let mut system = System::new(1, false);
    let service = worker(system.config(), "").await?;
    quick(&service, count, |number| format!("order-{number}")).await?;
    quick(&service, 1, |_| "last".into()).await?;
    let (events, began) = (
        system.operator().await.extent().await?.messages as usize,
        Instant::now(),
    );
    system.add(["tracker"]).await;
    while http::get(&system.url("tracker", "/api/sagas/quick/last"))
        .await
        .0
        != 200
    {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let (events, sagas, mut times) = (
        per_second(events, began),
        per_second(count, began),
        Map::new(),
    );
    let pages = [
        "/",
        "/flows",
        "/parked",
        "/services",
        "/sagas",
        "/sagas/quick/order-5",
    ]
    .map(String::from);
    let prefixes = ["order", "order-1", "order-12", "order-1234", "none"]
        .map(|prefix| format!("/sagas?q={prefix}"));
    let filters = ["status=running", "awaits=Check", "until=30s", "limit=1000"]
        .map(|filter| format!("/sagas?{filter}"));
    for path in pages.into_iter().chain(prefixes).chain(filters) {
        let url = system.url("tracker", &path);
        let load = async || {
            Ok(http::client()
                .get(&url)
                .send()
                .await?
                .error_for_status()?
                .bytes()
                .await?)
        };
        times.insert(path, median(async || millis(load()).await).await?.into());
    }
    Ok(json!({ "events_per_s": events, "sagas_per_s": sagas, "ms": times }))
}

/// Waits until a count has got this far.
pub async fn counted(service: &Service, key: &str, count: usize) -> Result<()> {
    while service
        .get::<Count>(key)
        .await?
        .is_none_or(|done| done.value.0 < count)
    {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}
