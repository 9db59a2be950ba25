//! The shop, the trip and the `pavane` command, as programs. Each example runs all its services in one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use pavane::prelude::*;
use pavane_tests::http;
use pavane_tests::system::System;
use serde_json::{Map, Value, json};

use crate::measure::{CALLERS, id, median, megabytes, millis, processor_seconds, put, rate, serve};

const SHOP: &str = "orders,inventory,payments,shipping,notifications,customers,analytics,tracker";
const KEYS: usize = 2000;
const PLENTY: u64 = 1 << 40;

#[derive(Clone, Copy, clap::Args)]
pub struct Orders {
    /// Orders in each of three rounds
    #[arg(long, default_value_t = ORDERS.count)]
    count: usize,
    #[arg(long, default_value_t = ORDERS.callers)]
    callers: usize,
    #[arg(long, default_value_t = ORDERS.lines)]
    lines: usize,
}

const ORDERS: Orders = Orders {
    count: 5000,
    callers: CALLERS,
    lines: 1,
};

async fn open(environment: &[(&str, &str)]) -> Result<System> {
    let (mut shop, client) = (System::new(1, false), http::builder().build()?);
    shop.environment.extend(
        environment
            .iter()
            .map(|&(name, value)| (name.into(), value.into())),
    );
    shop.add([SHOP]).await;
    rate(KEYS, CALLERS, async |key| {
        let product = json!({ "price_cents": 250, "stock": PLENTY });
        put(
            &client,
            shop.url("inventory", &format!("/products/{key}")),
            &product,
        )
        .await?;
        put(
            &client,
            shop.url("payments", &format!("/accounts/{key}")),
            &json!({ "balance_cents": PLENTY }),
        )
        .await
    })
    .await?;
    Ok(shop)
}

async fn confirmed(client: &reqwest::Client, url: String, body: Value) -> Result<()> {
    let answer = put(client, format!("{url}/{}?wait=60", id()), &body).await?;
    if answer["status"] == "confirmed" {
        Ok(())
    } else {
        fatal(answer)
    }
}

async fn order(
    shop: &System,
    Orders {
        count,
        callers,
        lines,
    }: Orders,
) -> Result<u64> {
    let client = http::builder().build()?;
    rate(count, callers, async |_| {
        let (customer, first) = (fastrand::usize(..KEYS).to_string(), fastrand::usize(..KEYS));
        let lines = (first..first + lines)
            .map(|sku| json!({ "sku": (sku % KEYS).to_string(), "quantity": 1 }));
        let order =
            json!({ "customer": customer, "country": "NZ", "lines": Vec::from_iter(lines) });
        confirmed(&client, shop.url("orders", "/orders"), order).await
    })
    .await
}

pub async fn shop(orders: Orders) -> Result<Value> {
    let mut shop = open(&[]).await?;
    let sagas = median(async || order(&shop, orders).await).await?;
    Ok(json!({ "orders_per_s": sagas, "peak_mb": megabytes(shop.process(0).id(), "VmHWM")? }))
}

pub async fn tracing() -> Result<Value> {
    const MARK: &[u8] = b"messaging.system";
    let spans = Arc::new(AtomicUsize::new(0));
    let counted = spans.clone();
    let collect = async move |body: Bytes| {
        counted.fetch_add(
            body.windows(MARK.len())
                .filter(|bytes| *bytes == MARK)
                .count(),
            Ordering::Relaxed,
        );
    };
    let collector = serve(
        axum::Router::new()
            .route("/", post(collect))
            .layer(DefaultBodyLimit::disable()),
    )
    .await?;
    let plain = open(&[("OTEL_SDK_DISABLED", "true")]).await?;
    let traced = open(&[("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &collector)]).await?;
    let percent =
        median(async || Ok(100 * order(&traced, ORDERS).await? / order(&plain, ORDERS).await?))
            .await?;
    let spans = spans.load(Ordering::Relaxed) as f64 / (3 * ORDERS.count) as f64;
    Ok(
        json!({ "percent_of_untraced_rate": percent, "handler_spans_per_order": (spans * 10.0).round() / 10.0 }),
    )
}

pub async fn trip() -> Result<Value> {
    let (mut agency, client) = (System::new(1, false), http::builder().build()?);
    agency.example = "trip";
    agency
        .add(["trips,hotel,car,flight,billing,provider,tracker"])
        .await;
    for what in ["hotel", "car", "flight"] {
        put(
            &client,
            agency.url(what, &format!("/capacity/{what}")),
            &json!({ "available": PLENTY }),
        )
        .await?;
    }
    let trip = json!({ "rooms": 1, "cars": 1, "seats": 2, "card": "ok" });
    let book = async |_| confirmed(&client, agency.url("trips", "/trips"), trip.clone()).await;
    Ok(json!({ "trips_per_s": median(async || rate(3000, CALLERS, &book).await).await? }))
}

pub async fn cli() -> Result<Value> {
    let (shop, mut results) = (open(&[]).await?, Map::new());
    let manifest = shop.folder().join("manifest.json");
    std::fs::write(
        &manifest,
        pavane_tests::program("shop")
            .arg("manifest")
            .output()?
            .stdout,
    )?;
    for count in [100, 30_000] {
        order(&shop, Orders { count, ..ORDERS }).await?;
        let open = shop.url("tracker", "/api/sagas?status=running");
        http::until(&open, |open| open["sagas"] == json!([])).await;
        let newest = http::get(&shop.url("tracker", "/api/sagas?limit=1"))
            .await
            .1;
        let id = newest["sagas"][0]["id"]
            .as_str()
            .ok_or("the tracker knows no saga")?;
        let commands: [&[&str]; 7] = [
            &["sagas", "list"],
            &["sagas", "show", "checkout", id],
            &["parked", "list"],
            &["doctor"],
            &["check", manifest.to_str().unwrap_or_default()],
            &["export", "--saga", id],
            &["export"],
        ];
        let mut times = Map::new();
        for command in commands {
            let run = async || {
                if shop.pavane(command).status.success() {
                    Ok(())
                } else {
                    fatal(command.join(" "))
                }
            };
            let name = Vec::from_iter(
                command
                    .iter()
                    .copied()
                    .take(2)
                    .filter(|word| !word.contains('/')),
            )
            .join(" ");
            times.insert(name, median(async || millis(run()).await).await?.into());
        }
        results.insert(format!("ms_after_{count}_orders"), times.into());
    }
    Ok(results.into())
}

pub async fn idle() -> Result<Value> {
    let mut shop = System::new(1, false);
    shop.add(["inventory"]).await;
    let process = shop.process(0).id();
    let (before, began) = (processor_seconds(process)?, Instant::now());
    tokio::time::sleep(Duration::from_secs(15)).await;
    let share = (processor_seconds(process)? - before) / began.elapsed().as_secs_f64();
    Ok(
        json!({ "percent_of_a_core": (share * 1e4).round() / 100.0, "mb": megabytes(process, "VmRSS")? }),
    )
}
