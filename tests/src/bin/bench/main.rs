//! Times single features on a real NATS server and SQLite. `docs/performance.md` has the results.

mod work;

use std::time::{Duration, Instant};

use axum::routing::{post, put};
use clap::Parser;
use futures_util::{StreamExt, TryStreamExt, stream};
use pavane::prelude::*;
use pavane::{CancellationToken, ReadFrom, web};
use pavane_tests::system::System;
use pavane_tests::{eventually, http};
use serde_json::{Value, json};

use crate::work::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, Debug, Parser)]
enum Bench {
    /// Outside calls of 100 ms each
    Calls { count: usize },
    /// What waiting sagas, each with a timer, cost other sagas
    Waiting { count: usize },
    /// Filling a view, beside a bare consumer
    View { count: usize },
    /// Rebuilding a store from its journal
    Store { count: usize },
    /// The tracker's fold, and then its slowest page or search
    Tracker { count: usize },
    /// A step through the gateway, beside a native outside step
    Gateway { count: usize },
}

/// Does something `count` times with 256 in flight, and returns how many a second.
async fn rate<T>(count: usize, each: impl AsyncFn(usize) -> Result<T>) -> Result<f64> {
    let began = Instant::now();
    stream::iter(0..count).map(|number| each(number)).buffer_unordered(256).try_for_each(async |_| Ok(())).await?;
    Ok((count as f64 / began.elapsed().as_secs_f64()).round())
}

fn memory_mb(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim_matches([':', ' ', '\t', 'k', 'B']).parse::<u64>().ok())
        .unwrap_or(0)
        / 1024
}

async fn worker(system: &System, participant: &str) -> Result<Service> {
    let worker = Worker { participant: participant.into(), http: http::builder().build()? };
    Ok(Service::builder("worker", system.config()).handle(worker).spawn().await?)
}

async fn quick(worker: &Service, round: &str, count: usize) -> Result<f64> {
    rate(count, async |number| {
        Ok(worker.start::<Quick>(&format!("{round}-{number}"), &Job(number)).await?.settled().await?)
    })
    .await
}

/// A shutdown leaves a long outbox to the next replica, and here there is none.
async fn stop_once_published(service: &Service) -> Result<()> {
    eventually("all is published", async || service.vitals().await.ok().filter(|it| it.outbox_age == 0.0)).await;
    Ok(service.stop().await?)
}

async fn serve(routes: axum::Router) -> Result<String> {
    let listener = web::listen("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(web::serve(listener, routes, CancellationToken::new()));
    Ok(url)
}

async fn run(bench: Bench, system: &mut System) -> Result<Value> {
    let participant = serve(axum::Router::new().route("/", post(async || "7"))).await?;
    let service = worker(system, &participant).await?;
    let per_second = |count: usize, began: Instant| (count as f64 / began.elapsed().as_secs_f64()).round();
    Ok(match bench {
        Bench::Calls { count } => {
            let began = Instant::now();
            rate(count, async |number| Ok(service.emit(&Slow(number)).await?)).await?;
            eventually("all have returned", async || {
                service.get::<Count>("slow").await.ok()?.filter(|done| done.value.0 == count)
            })
            .await;
            json!({ "ms": began.elapsed().as_millis() })
        }
        Bench::Waiting { count } => {
            let median = async |round: &str| {
                let mut rates = [0.0; 5];
                for (at, rate) in rates.iter_mut().enumerate() {
                    *rate = quick(&service, &format!("{round}{at}"), 15_000).await?;
                }
                rates.sort_by(f64::total_cmp);
                Ok::<_, pavane::Failure>((rates[2], memory_mb("VmRSS")))
            };
            let before = median("before").await?;
            rate(count, async |number| Ok(service.start::<Waiting>(&number.to_string(), &Job(number)).await?)).await?;
            // Each is listed as open once it is 10 s old.
            tokio::time::sleep(Duration::from_secs(12)).await;
            json!({ "sagas_per_s_and_mb": { "before": before, "after": median("after").await? } })
        }
        Bench::View { count } => {
            rate(count, async |number| Ok(service.emit(&Sold(number)).await?)).await?;
            let last = service.emit(&Sold(0)).await?;
            stop_once_published(&service).await?;
            let (began, mut reader) =
                (Instant::now(), system.operator().await.read(ReadFrom::Beginning, &["sold"]).await?);
            while !reader.is_at_end() {
                reader.next().await?;
            }
            let (bare, began) = (per_second(count, began), Instant::now());
            Service::builder("reader", system.config()).handle(Sales).spawn().await?.view("sales")?.seen(last).await?;
            json!({ "view_per_s": per_second(count, began), "bare_per_s": bare, "peak_mb": memory_mb("VmHWM") })
        }
        Bench::Store { count } => {
            rate(count, async |number| {
                Ok(service.update(&format!("key-{number}"), |it: &mut One<Count>, _| Ok(it.or_default().0)).await?)
            })
            .await?;
            stop_once_published(&service).await?;
            std::fs::remove_dir_all(system.folder().join("worker"))?;
            let began = Instant::now();
            let rebuilt = worker(system, "").await?.get::<Count>(&format!("key-{}", count - 1)).await?.is_some();
            json!({ "records_per_s": per_second(count, began), "rebuilt": rebuilt, "peak_mb": memory_mb("VmHWM") })
        }
        Bench::Tracker { count } => {
            quick(&service, "order", count).await?;
            quick(&service, "last", 1).await?;
            let (events, began) = (system.operator().await.extent().await?.messages as usize, Instant::now());
            system.add(["tracker"]).await;
            while http::get(&system.url("tracker", "/api/sagas/quick/last-0")).await.0 != 200 {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            let (folded, mut times) = (per_second(events, began), serde_json::Map::new());
            let searches = [
                "",
                "?q=order",
                "?q=order-1",
                "?q=order-12",
                "?q=order-1234",
                "?q=none",
                "?status=running",
                "?awaits=Check",
                "?until=30s",
                "?limit=1000",
            ];
            for path in ["/", "/flows", "/parked", "/services", "/sagas/quick/order-5"]
                .map(String::from)
                .into_iter()
                .chain(searches.map(|it| format!("/sagas{it}")))
            {
                let began = Instant::now();
                http::client().get(system.url("tracker", &path)).send().await?.error_for_status()?.bytes().await?;
                times.insert(path, json!(began.elapsed().as_millis()));
            }
            json!({ "events_per_s": folded, "sagas_per_s": (folded * count as f64 / events as f64).round(), "ms": times })
        }
        Bench::Gateway { count } => {
            let start = async |axum::extract::State(service): axum::extract::State<Service>,
                               axum::extract::Path(id): axum::extract::Path<String>| {
                service.start::<Calling>(&id, &Job(7)).await?.settled().await.map(drop)
            };
            let (native, port) = (
                serve(axum::Router::new().route("/{id}", put(start)).with_state(service)).await?,
                pavane_dev::free_port()?,
            );
            let step = format!(
                "name = 'Call'\non = ['wanted']\nemits = 'called'\nforward = '{participant}'\ncompensate = 'none'"
            );
            let file = pavane_gateway::File::parse(&format!(
                "listen = '127.0.0.1:{port}'\n[[saga]]\nkind = 'over'\n[[saga.step]]\n{step}"
            ))?;
            let mut secrets = pavane_gateway::Secrets::default();
            secrets.signing = Some("a secret of some length".into());
            tokio::spawn(pavane_gateway::run(
                file,
                secrets,
                system.config(),
                axum::Router::new(),
                CancellationToken::new(),
            ));
            http::until(&format!("http://127.0.0.1:{port}/healthz"), |_| true).await;
            let client = http::builder().build()?;
            let load = async |url: String| {
                rate(count, async |id| {
                    Ok(client
                        .put(format!("{url}/{id}?wait=60"))
                        .body("7")
                        .send()
                        .await?
                        .error_for_status()?
                        .bytes()
                        .await?)
                })
                .await
            };
            json!({ "native_per_s": load(native).await?, "gateway_per_s": load(format!("http://127.0.0.1:{port}/sagas/over")).await? })
        }
    })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let bench = Bench::parse();
    println!("{bench:?}: {}", run(bench, &mut System::new(1, false)).await?);
    Ok(())
}
