//! Benchmarks of the shop, the trip and the `pavane` command, as programs. Each example runs all
//! its services in one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use pavane::prelude::*;
use pavane_tests::http;
use pavane_tests::system::System;
use serde_json::{Map, Value, json};

use crate::measure::{
    CALLERS, ROUNDS, median, millis, peak_megabytes, processor_seconds, put, random_id, rate,
    resident_megabytes, serve,
};

const SHOP: &str = "orders,inventory,payments,shipping,notifications,customers,analytics,tracker";
const AGENCY: &str = "trips,hotel,car,flight,billing,provider,tracker";

/// How many products, and how many customers, the orders are spread over.
const KEYS: usize = 2000;
const PLENTY: u64 = 1 << 40;

#[derive(Clone, Copy, clap::Args)]
pub struct OrderLoad {
    /// Orders in each of three rounds
    #[arg(long, default_value_t = DEFAULT_LOAD.count)]
    count: usize,
    #[arg(long, default_value_t = DEFAULT_LOAD.callers)]
    callers: usize,
    #[arg(long, default_value_t = DEFAULT_LOAD.lines)]
    lines: usize,
}

const DEFAULT_LOAD: OrderLoad = OrderLoad {
    count: 5000,
    callers: CALLERS,
    lines: 1,
};

/// Starts a shop with these environment variables, and seeds its products and accounts.
async fn open_shop(variables: &[(&str, &str)]) -> Result<System> {
    let mut shop = System::on_sqlite();
    for &(name, value) in variables {
        shop.set_variable(name, value);
    }
    shop.add([SHOP]).await;

    let client = http::builder().build()?;
    rate(KEYS, CALLERS, async |key| {
        let product = shop.url("inventory", &format!("/products/{key}"));
        let listing = json!({ "price_cents": 250, "stock": PLENTY });
        put(&client, product, &listing).await?;

        let account = shop.url("payments", &format!("/accounts/{key}"));
        put(&client, account, &json!({ "balance_cents": PLENTY })).await
    })
    .await?;
    Ok(shop)
}

/// Puts an order or a trip with a new id under `url`, and fails unless it is confirmed.
async fn put_and_confirm(client: &reqwest::Client, url: String, body: Value) -> Result<()> {
    let answer = put(client, format!("{url}/{}?wait=60", random_id()), &body).await?;
    if answer["status"] != "confirmed" {
        return fatal(answer);
    }
    Ok(())
}

/// Places orders, and returns how many were confirmed per second.
async fn place_orders(shop: &System, load: OrderLoad) -> Result<u64> {
    let client = http::builder().build()?;
    rate(load.count, load.callers, async |_| {
        let order = random_order(load.lines);
        put_and_confirm(&client, shop.url("orders", "/orders"), order).await
    })
    .await
}

fn random_order(line_count: usize) -> Value {
    let customer = fastrand::usize(..KEYS).to_string();
    let first_sku = fastrand::usize(..KEYS);
    let lines: Vec<Value> = (first_sku..first_sku + line_count)
        .map(|sku| json!({ "sku": (sku % KEYS).to_string(), "quantity": 1 }))
        .collect();
    json!({ "customer": customer, "country": "NZ", "lines": lines })
}

pub async fn shop(load: OrderLoad) -> Result<Value> {
    let mut shop = open_shop(&[]).await?;
    let orders_per_second = median(async || place_orders(&shop, load).await).await?;
    let peak = peak_megabytes(shop.process(0).id())?;
    Ok(json!({ "orders_per_s": orders_per_second, "peak_mb": peak }))
}

/// Compares a shop that exports every span with one that traces nothing.
pub async fn tracing() -> Result<Value> {
    let spans = Arc::new(AtomicUsize::new(0));
    let collector = start_collector(spans.clone()).await?;
    let untraced = open_shop(&[("OTEL_SDK_DISABLED", "true")]).await?;
    let traced = open_shop(&[("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &collector)]).await?;

    let percent = median(async || {
        let traced_rate = place_orders(&traced, DEFAULT_LOAD).await?;
        let untraced_rate = place_orders(&untraced, DEFAULT_LOAD).await?;
        Ok(100 * traced_rate / untraced_rate)
    })
    .await?;

    let orders = ROUNDS * DEFAULT_LOAD.count;
    let spans_per_order = spans.load(Ordering::Relaxed) as f64 / orders as f64;
    Ok(json!({
        "percent_of_untraced_rate": percent,
        "handler_spans_per_order": (spans_per_order * 10.0).round() / 10.0,
    }))
}

/// Starts a stand-in for a trace collector, which only counts the spans of handlers. Returns its
/// URL.
async fn start_collector(spans: Arc<AtomicUsize>) -> Result<String> {
    /// The span of each handler has this attribute once, so the body need not be decoded.
    const ATTRIBUTE: &[u8] = b"messaging.system";

    let collect = async move |body: Bytes| {
        let windows = body.windows(ATTRIBUTE.len());
        let count = windows.filter(|bytes| *bytes == ATTRIBUTE).count();
        spans.fetch_add(count, Ordering::Relaxed);
    };
    let routes = Router::new().route("/", post(collect));
    serve(routes.layer(DefaultBodyLimit::disable())).await
}

pub async fn trip() -> Result<Value> {
    let mut agency = System::on_sqlite();
    agency.example = "trip";
    agency.add([AGENCY]).await;

    let client = http::builder().build()?;
    for supplier in ["hotel", "car", "flight"] {
        let capacity = agency.url(supplier, &format!("/capacity/{supplier}"));
        put(&client, capacity, &json!({ "available": PLENTY })).await?;
    }

    let trip = json!({ "rooms": 1, "cars": 1, "seats": 2, "card": "ok" });
    let book =
        async |_| put_and_confirm(&client, agency.url("trips", "/trips"), trip.clone()).await;
    let trips_per_second = median(async || rate(3000, CALLERS, &book).await).await?;
    Ok(json!({ "trips_per_s": trips_per_second }))
}

/// Times the `pavane` command after few orders, and again after many.
pub async fn cli() -> Result<Value> {
    let shop = open_shop(&[]).await?;
    let manifest = shop.folder().join("manifest.json");
    let output = pavane_tests::program("shop").arg("manifest").output()?;
    std::fs::write(&manifest, output.stdout)?;

    let mut results = Map::new();
    for count in [100, 30_000] {
        place_orders(
            &shop,
            OrderLoad {
                count,
                ..DEFAULT_LOAD
            },
        )
        .await?;
        let running = shop.url("tracker", "/api/sagas?status=running");
        http::until(&running, |page| page["sagas"] == json!([])).await;

        let times = time_commands(&shop, &manifest.to_string_lossy()).await?;
        results.insert(format!("ms_after_{count}_orders"), times);
    }
    Ok(results.into())
}

async fn time_commands(shop: &System, manifest: &str) -> Result<Value> {
    let newest = http::get(&shop.url("tracker", "/api/sagas?limit=1")).await;
    let Some(id) = newest.body["sagas"][0]["id"].as_str() else {
        return fatal("the tracker knows no saga");
    };
    let commands: [(&str, &[&str]); 7] = [
        ("sagas list", &["sagas", "list"]),
        ("sagas show", &["sagas", "show", "checkout", id]),
        ("parked list", &["parked", "list"]),
        ("doctor", &["doctor"]),
        ("check", &["check", manifest]),
        ("export --saga", &["export", "--saga", id]),
        ("export", &["export"]),
    ];

    let mut times = Map::new();
    for (label, arguments) in commands {
        let run = async || {
            if !shop.pavane(arguments).status.success() {
                return fatal(format!("`pavane {}` failed", arguments.join(" ")));
            }
            Ok(())
        };
        let time = median(async || millis(run()).await).await?;
        times.insert(label.into(), time.into());
    }
    Ok(times.into())
}

/// The processor time and the memory of one service that has nothing to do.
pub async fn idle() -> Result<Value> {
    let mut shop = System::on_sqlite();
    shop.add(["inventory"]).await;
    let process = shop.process(0).id();

    let used_before = processor_seconds(process)?;
    let began = Instant::now();
    tokio::time::sleep(Duration::from_secs(15)).await;
    let used = processor_seconds(process)? - used_before;
    let percent = 100.0 * used / began.elapsed().as_secs_f64();

    Ok(json!({
        "percent_of_a_core": (percent * 100.0).round() / 100.0,
        "mb": resident_megabytes(process)?,
    }))
}
