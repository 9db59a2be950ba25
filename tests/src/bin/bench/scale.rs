//! What a great many sagas, events and records cost.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use pavane::prelude::*;
use pavane::{Config, ReadFrom};
use pavane_tests::eventually;
use pavane_tests::system::System;
use serde_json::{Value, json};

use crate::features::counted;
use crate::measure::{CALLERS, id, median, megabytes, per_second, printed, rate};
use crate::shapes::{Asked, Receiver, Sender, Short};
use crate::work::*;

const ROUND: usize = 20_000;

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    Handler,
    View,
    Rebuild,
}

/// Runs in a process of its own, so that its peak memory is not that of the load.
pub async fn apart(part: Part, count: usize) -> Result<Value> {
    let (config, began) = (Config::from_env()?, Instant::now());
    match part {
        Part::Handler => {
            counted(
                &Service::builder("handler", config)
                    .handle(Tally)
                    .spawn()
                    .await?,
                "all",
                count,
            )
            .await?
        }
        Part::View => {
            let service = Service::builder("view", config)
                .handle(Sales)
                .spawn()
                .await?;
            let sum = async || {
                Ok::<usize, pavane::Error>(
                    service
                        .view("sales")?
                        .list::<Count>(None, KEYS)
                        .await?
                        .iter()
                        .map(|it| it.value.0)
                        .sum(),
                )
            };
            while sum().await? < count {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        Part::Rebuild => {
            _ = worker(config, "")
                .await?
                .get::<Count>(&(count - 1).to_string())
                .await?
                .ok_or("it is lost")?
        }
    }
    Ok(json!({ "per_s": per_second(count, began), "peak_mb": megabytes("self", "VmHWM")? }))
}

fn run_apart(system: &System, part: &str, count: usize) -> Result<Value> {
    let mut command = pavane_tests::program("bench");
    command.args(["apart", part, &count.to_string()]);
    command.envs(system.environment.clone());
    printed(
        command
            .env("NATS_URL", system.nats_url())
            .env("PAVANE_DATA", system.folder()),
    )
}

/// A shutdown leaves a long outbox to the next replica, and here there is none.
async fn stop_once_published(service: Service) -> Result<()> {
    eventually("all is published", async || {
        service
            .vitals()
            .await
            .ok()
            .filter(|it| it.outbox_age == 0.0)
    })
    .await;
    Ok(service.stop().await?)
}

async fn sagas_per_second(service: &Service) -> Result<u64> {
    median(async || quick(service, ROUND, |_| id()).await).await
}

pub async fn waiting(count: usize) -> Result<Value> {
    let system = System::new(1, false);
    let service = worker(system.config(), "").await?;
    let before = (
        sagas_per_second(&service).await?,
        megabytes("self", "VmRSS")?,
    );
    rate(count, CALLERS, async |number| {
        Ok(service.start::<Waiting>(&id(), &Job(number)).await?)
    })
    .await?;
    // Each is listed as open once it is 10 s old.
    tokio::time::sleep(Duration::from_secs(12)).await;
    let after = (
        sagas_per_second(&service).await?,
        megabytes("self", "VmRSS")?,
    );
    Ok(json!({ "sagas_per_s_and_mb": { "before": before, "after": after } }))
}

/// The two stores take turns, since the machine's speed drifts. They share one NATS server, whose own speed depends on
/// how many messages it has had in the last two minutes.
pub async fn stored(count: usize, alone: bool) -> Result<Value> {
    let (system, mut rates) = (System::new(1, false), Vec::new());
    let config = |namespace: &str| {
        let mut config = system.config();
        (config.namespace, config.data) = (namespace.into(), system.folder().join(namespace));
        config
    };
    let open = async |namespace: &str| {
        let owner = || {
            Service::builder("sender", config(namespace))
                .handle(Sender)
                .spawn()
        };
        Ok::<_, pavane::Failure>(if alone {
            worker(config(namespace), "").await?
        } else {
            owner().await?
        })
    };
    let receiver = async |namespace: &str| {
        Service::builder("receiver", config(namespace))
            .handle(Receiver)
            .spawn()
            .await
    };
    let run = async |owner: &Service, count| {
        let one = async |_| {
            Ok(owner
                .start::<Short>(&id(), &Asked::usual())
                .await?
                .settled()
                .await?)
        };
        if alone {
            quick(owner, count, |_| id()).await
        } else {
            rate(count, CALLERS, one).await
        }
    };
    let (owner, _receiver) = (open("full").await?, receiver("full").await?);
    run(&owner, count).await?;
    let percent = median(async || {
        let empty = id();
        let (new, other) = (open(&empty).await?, receiver(&empty).await?);
        let pair = (run(&owner, 2 * ROUND).await?, run(&new, 2 * ROUND).await?);
        rates.push(pair);
        Ok(tokio::try_join!(new.stop(), other.stop()).map(|_| 100 * pair.0 / pair.1)?)
    });
    let percent = percent.await?;
    stop_once_published(owner).await?;
    let start = median(async || {
        let began = Instant::now();
        let (owner, took) = (open("full").await?, began.elapsed().as_millis() as u64);
        Ok(owner.stop().await.map(|()| took)?)
    });
    Ok(
        json!({ "percent_of_empty": percent, "sagas_per_s_full_and_empty": rates, "start_ms": start.await? }),
    )
}

pub async fn backlog(count: usize) -> Result<Value> {
    let system = System::new(1, false);
    let source = worker(system.config(), "").await?;
    rate(count, CALLERS, async |number| {
        Ok(source.emit(&Sold(number)).await?)
    })
    .await?;
    stop_once_published(source).await?;
    let (began, mut reader) = (
        Instant::now(),
        system
            .operator()
            .await
            .read(ReadFrom::Beginning, &["sold"])
            .await?,
    );
    while !reader.is_at_end() {
        reader.next().await?;
    }
    let bare = per_second(count, began);
    let (handler, view) = (
        run_apart(&system, "handler", count)?,
        run_apart(&system, "view", count)?,
    );
    Ok(json!({ "bare_per_s": bare, "handler": handler, "view": view }))
}

pub async fn store(count: usize) -> Result<Value> {
    let mut system = System::new(1, false);
    let service = worker(system.config(), "").await?;
    let create = |it: &mut One<Count>, _: &mut Context| Ok(it.or_default().0);
    rate(count, CALLERS, async |number| {
        Ok(service.update(&number.to_string(), create).await?)
    })
    .await?;
    stop_once_published(service).await?;
    std::fs::remove_dir_all(system.folder().join("worker"))?;
    let refusal = Service::builder("worker", system.config())
        .spawn()
        .await
        .err();
    let code = refusal
        .as_ref()
        .and_then(pavane::Error::resume_code)
        .ok_or("an empty store did not ask for consent")?;
    system
        .environment
        .push(("PAVANE_RESUME".into(), code.into()));
    run_apart(&system, "rebuild", count)
}
