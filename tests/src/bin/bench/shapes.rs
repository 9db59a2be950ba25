//! A benchmark of a saga between two services in this process. Flags vary its shape.

use std::process;

use futures_util::future::try_join_all;
use pavane::ServiceBuilder;
use pavane::prelude::*;
use pavane_tests::system::{Database, System};
use serde_json::{Value, json};

use crate::long::{Even, Hop, Long, Odd};
use crate::measure::{CALLERS, median, peak_megabytes, random_id, rate};
use crate::work::Count;

const KEYS: usize = 10_000;
const BYTES: usize = 100;

/// Each event takes its text from one of this many places in a long random text, so that the events
/// differ and do not compress well.
const TEXT_OFFSETS: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Shape {
    /// Sagas in each of three rounds
    #[arg(long, default_value_t = 20_000)]
    count: usize,
    #[arg(long, default_value_t = CALLERS)]
    callers: usize,
    /// How many entities the sagas are spread over
    #[arg(long, default_value_t = KEYS)]
    keys: usize,
    /// Random text in each event
    #[arg(long, default_value_t = BYTES)]
    bytes: usize,
    /// Every saga is rejected at its last step
    #[arg(long)]
    aborts: bool,
    /// 50 steps that change no entity, in place of 2 that do
    #[arg(long)]
    long: bool,
    #[arg(long)]
    postgres: bool,
    /// The replicas of each service
    #[arg(long, default_value_t = 1)]
    replicas: usize,
    /// The nodes of NATS: 1 or 3
    #[arg(long, default_value_t = 1)]
    nodes: usize,
}

#[derive(Clone, Event, Serialize, Deserialize)]
#[event("asked")]
pub struct Asked {
    key: String,
    text: String,
    aborts: bool,
}

impl Asked {
    /// A request as the default flags make it.
    pub fn typical() -> Self {
        Self {
            key: fastrand::usize(..KEYS).to_string(),
            text: random_text(BYTES),
            aborts: false,
        }
    }
}

#[derive(Event, Serialize, Deserialize)]
#[event("sent")]
pub struct Sent(Asked);

#[derive(Event, Serialize, Deserialize)]
#[event("received")]
pub struct Received(Asked);

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("refused")]
pub struct Refused;

saga! {
    pub Short {
        Send:    Asked => Sent;
        Receive: Sent  => Received | Refused, pivot;
    }
}

pub struct Sender;

#[pavane::handlers]
impl Sender {
    #[step(Short::Send, compensate = undo)]
    fn send(&self, asked: &Asked, #[key(&asked.key)] sent: &mut One<Count>) -> Outcome<Sent> {
        sent.or_default().0 += 1;
        Ok(Sent(asked.clone()))
    }

    fn undo(&self, asked: &Asked, #[key(&asked.key)] sent: &mut One<Count>) {
        sent.or_default().0 -= 1;
    }
}

pub struct Receiver;

#[pavane::handlers]
impl Receiver {
    #[step(Short::Receive, compensate = none)]
    fn receive(
        &self,
        sent: &Sent,
        #[key(&sent.0.key)] received: &mut One<Count>,
    ) -> Outcome<Received, Refused> {
        received.or_default().0 += 1;
        if sent.0.aborts {
            reject(Refused)
        } else {
            Ok(Received(sent.0.clone()))
        }
    }
}

pub async fn run(shape: Shape) -> Result<Value> {
    let database = if shape.postgres {
        Database::Postgres
    } else {
        Database::Sqlite
    };
    let system = System::new(shape.nodes, database);

    let spawn_replicas = async |name, add_handlers: fn(ServiceBuilder) -> ServiceBuilder| {
        let spawn = |_| add_handlers(Service::builder(name, system.config())).spawn();
        try_join_all((0..shape.replicas).map(spawn)).await
    };
    let senders = spawn_replicas("sender", |builder| builder.handle(Sender).handle(Even)).await?;
    spawn_replicas("receiver", |builder| builder.handle(Receiver).handle(Odd)).await?;

    let text = random_text(TEXT_OFFSETS + shape.bytes);
    let run_saga = async |number: usize| {
        let sender = &senders[number % senders.len()];
        let is_committed = if shape.long {
            commits::<Long>(sender, &Hop).await?
        } else {
            commits::<Short>(sender, &shape.request(&text)).await?
        };
        if is_committed == shape.aborts {
            return fatal("a saga had the wrong verdict");
        }
        Ok(())
    };

    let sagas = median(async || rate(shape.count, shape.callers, &run_saga).await).await?;
    Ok(json!({ "sagas_per_s": sagas, "peak_mb": peak_megabytes(process::id())? }))
}

impl Shape {
    fn request(&self, text: &str) -> Asked {
        let offset = fastrand::usize(..TEXT_OFFSETS);
        Asked {
            key: fastrand::usize(..self.keys).to_string(),
            text: text[offset..offset + self.bytes].into(),
            aborts: self.aborts,
        }
    }
}

/// Runs one saga until it is settled, and tells whether it was committed.
async fn commits<S: Saga>(owner: &Service, request: &S::Request) -> Result<bool> {
    let saga = owner.start::<S>(&random_id(), request).await?;
    Ok(saga.settled().await?.is_committed())
}

fn random_text(bytes: usize) -> String {
    (0..bytes).map(|_| fastrand::alphanumeric()).collect()
}
