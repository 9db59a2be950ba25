//! A saga between two services in this process.

use futures_util::future::try_join_all;
use pavane::ServiceBuilder;
use pavane::prelude::*;
use pavane_tests::system::System;
use serde_json::{Value, json};

use crate::long::{Even, Hop, Long, Odd};
use crate::measure::{CALLERS, id, median, megabytes, rate};
use crate::work::Count;

const KEYS: usize = 10_000;
const BYTES: usize = 100;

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
    /// Of each service
    #[arg(long, default_value_t = 1)]
    replicas: usize,
    /// Of NATS: 1 or 3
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
    pub fn usual() -> Self {
        let text = (0..BYTES).map(|_| fastrand::alphanumeric()).collect();
        Self {
            key: fastrand::usize(..KEYS).to_string(),
            text,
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

saga! { pub Short { Send: Asked => Sent; Receive: Sent => Received | Refused, pivot; } }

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
    let system = System::new(shape.nodes, shape.postgres);
    let replicas = async |name, handlers: fn(ServiceBuilder) -> ServiceBuilder| {
        try_join_all(
            (0..shape.replicas).map(|_| handlers(Service::builder(name, system.config())).spawn()),
        )
        .await
    };
    let senders = replicas("sender", |service| service.handle(Sender).handle(Even)).await?;
    replicas("receiver", |service| service.handle(Receiver).handle(Odd)).await?;
    let text = String::from_iter((0..shape.bytes + (1 << 20)).map(|_| fastrand::alphanumeric()));
    let one = async |number: usize| {
        let sender = &senders[number % senders.len()];
        let is_committed = if shape.long {
            sender
                .start::<Long>(&id(), &Hop)
                .await?
                .settled()
                .await?
                .is_committed()
        } else {
            let (key, text) = (
                fastrand::usize(..shape.keys),
                &text[fastrand::usize(..1 << 20)..][..shape.bytes],
            );
            let asked = Asked {
                key: key.to_string(),
                text: text.into(),
                aborts: shape.aborts,
            };
            sender
                .start::<Short>(&id(), &asked)
                .await?
                .settled()
                .await?
                .is_committed()
        };
        if is_committed == shape.aborts {
            fatal("a saga had the wrong verdict")
        } else {
            Ok(())
        }
    };
    let sagas = median(async || rate(shape.count, shape.callers, &one).await).await?;
    Ok(json!({ "sagas_per_s": sagas, "peak_mb": megabytes("self", "VmHWM")? }))
}
