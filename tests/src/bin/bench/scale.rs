//! Benchmarks of what a great many sagas, events and records cost.

use std::process;
use std::time::{Duration, Instant};

use pavane::prelude::*;
use pavane::{Config, ReadFrom};
use pavane_tests::system::System;
use pavane_tests::wait_until;
use serde_json::{Value, json};

use crate::measure::{
    CALLERS, median, peak_megabytes, per_second, printed_json, random_id, rate, resident_megabytes,
};
use crate::shapes::{Asked, Receiver, Sender, Short};
use crate::work::*;

const SAGAS_PER_ROUND: usize = 20_000;

/// The speed of new sagas and the memory in use, before and after `count` sagas begin to wait.
pub async fn waiting(count: usize) -> Result<Value> {
    let system = System::on_sqlite();
    let worker = spawn_worker(system.config()).await?;
    let before = speed_and_memory(&worker).await?;

    let start = async |number| Ok(worker.start::<Waiting>(&random_id(), &Job(number)).await?);
    rate(count, CALLERS, start).await?;
    // Pavane lists a saga as open once it is 10 s old, so this waits until all are listed.
    tokio::time::sleep(Duration::from_secs(12)).await;

    let after = speed_and_memory(&worker).await?;
    Ok(json!({ "sagas_per_s_and_mb": { "before": before, "after": after } }))
}

async fn speed_and_memory(worker: &Service) -> Result<Value> {
    let round = async || run_quick_sagas(worker, SAGAS_PER_ROUND, |_| random_id()).await;
    let sagas_per_second = median(round).await?;
    let megabytes = resident_megabytes(process::id())?;
    Ok(json!([sagas_per_second, megabytes]))
}

/// The sagas with which [`stored`] fills a store, and which it measures.
#[derive(Clone, Copy)]
pub enum Workload {
    /// [`Short`] sagas, between two services that each change an entity.
    TwoServices,
    /// [`Quick`] sagas, within one service that changes no entity.
    OneService,
}

impl Workload {
    async fn spawn_owner(self, config: Config) -> Result<Service> {
        match self {
            Self::TwoServices => {
                let builder = Service::builder("sender", config).handle(Sender);
                Ok(builder.spawn().await?)
            }
            Self::OneService => spawn_worker(config).await,
        }
    }

    /// Runs `count` sagas, and returns how many settled per second.
    async fn run(self, owner: &Service, count: usize) -> Result<u64> {
        let run_short_saga = async |_| {
            let saga = owner
                .start::<Short>(&random_id(), &Asked::typical())
                .await?;
            Ok(saga.settled().await?)
        };
        match self {
            Self::TwoServices => rate(count, CALLERS, run_short_saga).await,
            Self::OneService => run_quick_sagas(owner, count, |_| random_id()).await,
        }
    }
}

/// Compares a store that holds `count` settled sagas with an empty one, and times a start on it.
///
/// The two stores are measured alternately, since the machine's speed drifts. They share one NATS
/// server, whose own speed depends on how many messages it has had in the last two minutes.
pub async fn stored(count: usize, workload: Workload) -> Result<Value> {
    let system = System::on_sqlite();
    let full_config = in_namespace(&system, "full");
    let full_owner = workload.spawn_owner(full_config.clone()).await?;
    let _full_receiver = spawn_receiver(full_config.clone()).await?;
    workload.run(&full_owner, count).await?;

    let mut rates = Vec::new();
    let percent_of_empty = median(async || {
        let empty_config = in_namespace(&system, &random_id());
        let empty_owner = workload.spawn_owner(empty_config.clone()).await?;
        let empty_receiver = spawn_receiver(empty_config).await?;

        let full_rate = workload.run(&full_owner, 2 * SAGAS_PER_ROUND).await?;
        let empty_rate = workload.run(&empty_owner, 2 * SAGAS_PER_ROUND).await?;
        rates.push([full_rate, empty_rate]);

        tokio::try_join!(empty_owner.stop(), empty_receiver.stop())?;
        Ok(100 * full_rate / empty_rate)
    })
    .await?;
    stop_once_published(full_owner).await?;

    let start_millis = median(async || {
        let began = Instant::now();
        let owner = workload.spawn_owner(full_config.clone()).await?;
        let took = began.elapsed();
        owner.stop().await?;
        Ok(took.as_millis() as u64)
    })
    .await?;

    Ok(json!({
        "percent_of_empty": percent_of_empty,
        "sagas_per_s_full_and_empty": rates,
        "start_ms": start_millis,
    }))
}

/// Settings for services that have streams and stores of their own.
fn in_namespace(system: &System, namespace: &str) -> Config {
    let mut config = system.config();
    config.namespace = namespace.into();
    config.data = system.folder().join(namespace);
    config
}

async fn spawn_receiver(config: Config) -> Result<Service> {
    let builder = Service::builder("receiver", config).handle(Receiver);
    Ok(builder.spawn().await?)
}

/// How fast a bare reader, a handler and a view each get through `count` events in the stream.
pub async fn backlog(count: usize) -> Result<Value> {
    let system = System::on_sqlite();
    let source = spawn_worker(system.config()).await?;
    let emit = async |number| Ok(source.emit(&Sold(number)).await?);
    rate(count, CALLERS, emit).await?;
    stop_once_published(source).await?;

    let began = Instant::now();
    let operator = system.operator().await;
    let mut reader = operator.read(ReadFrom::Beginning, &["sold"]).await?;
    while !reader.is_at_end() {
        reader.next().await?;
    }
    let bare = per_second(count, began);

    let handler = in_own_process(&system, "handler", count)?;
    let view = in_own_process(&system, "view", count)?;
    Ok(json!({ "bare_per_s": bare, "handler": handler, "view": view }))
}

/// How fast a lost store with `count` entities is rebuilt from its journal.
pub async fn store(count: usize) -> Result<Value> {
    let mut system = System::on_sqlite();
    let worker = spawn_worker(system.config()).await?;
    let create = |entity: &mut One<Count>, _: &mut Context| Ok(entity.or_default().0);
    let update = async |number: usize| Ok(worker.update(&number.to_string(), create).await?);
    rate(count, CALLERS, update).await?;
    stop_once_published(worker).await?;

    std::fs::remove_dir_all(system.folder().join("worker"))?;
    let Err(refusal) = Service::builder("worker", system.config()).spawn().await else {
        return fatal("an empty store started without asking");
    };
    let Some(code) = refusal.resume_code() else {
        return fatal(format!("an empty store gave no resume code: {refusal}"));
    };
    system.set_variable("PAVANE_RESUME", code);

    in_own_process(&system, "rebuild", count)
}

/// A shutdown leaves a long outbox to the next replica, and here there is none. So this waits until
/// the outbox is empty.
async fn stop_once_published(service: Service) -> Result<()> {
    wait_until("all is published", async || {
        let vitals = service.vitals().await;
        vitals.is_ok_and(|vitals| vitals.outbox_age == 0.0)
    })
    .await;
    Ok(service.stop().await?)
}

/// Work that runs in a process of its own, so that its peak memory does not include the load's.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    Handler,
    View,
    Rebuild,
}

/// Runs `bench apart`, which calls [`run_part`], and returns its figures.
fn in_own_process(system: &System, part: &str, count: usize) -> Result<Value> {
    let mut command = pavane_tests::program("bench");
    command
        .args(["apart", part, &count.to_string()])
        .envs(system.environment.clone())
        .env("NATS_URL", system.nats_url())
        .env("PAVANE_DATA", system.folder());
    printed_json(&mut command)
}

pub async fn run_part(part: Part, count: usize) -> Result<Value> {
    let config = Config::from_env()?;
    let began = Instant::now();
    match part {
        Part::Handler => catch_up_handler(config, count).await?,
        Part::View => catch_up_view(config, count).await?,
        Part::Rebuild => rebuild_store(config, count).await?,
    }
    Ok(json!({ "per_s": per_second(count, began), "peak_mb": peak_megabytes(process::id())? }))
}

async fn catch_up_handler(config: Config, count: usize) -> Result<()> {
    let service = Service::builder("handler", config)
        .handle(Tally)
        .spawn()
        .await?;
    wait_for_count(&service, "all", count).await
}

async fn catch_up_view(config: Config, count: usize) -> Result<()> {
    let service = Service::builder("view", config)
        .handle(Sales)
        .spawn()
        .await?;
    loop {
        let counts = service.view("sales")?.list::<Count>(None, KEYS).await?;
        let seen: usize = counts.iter().map(|count| count.value.0).sum();
        if seen >= count {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn rebuild_store(config: Config, count: usize) -> Result<()> {
    let worker = spawn_worker(config).await?;
    let last_key = (count - 1).to_string();
    if worker.get::<Count>(&last_key).await?.is_none() {
        return fatal("the rebuilt store lacks the last entity");
    }
    Ok(())
}
