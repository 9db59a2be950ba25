//! Creates consumers within the limits of the account, and opens feeds on them.
//!
//! A subscription has a durable consumer, which a service's replicas share. A reader has a
//! temporary consumer of its own.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::consumer::{self, AckPolicy, DeliverPolicy};
use pavane_protocol::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::JetStream;
use super::api::{Api, NO_ARGUMENTS};
use super::api_error::call_refused;
use super::pull::Pull;
use crate::bus::crawl::{IN_FLIGHT, crawl};
use crate::bus::{ACK_WAIT, BusResult, ConsumerState, Start, StoredMessage, Stream, Subscription};

/// The most messages that a durable consumer has delivered and not had acknowledged.
const MAX_ACK_PENDING: i64 = 20_000;
/// The server deletes a temporary consumer that nobody has pulled from for this long.
const INACTIVE_THRESHOLD: Duration = Duration::from_secs(20);

/// It is written as `<stream>.<name>`, as it stands in subjects.
#[derive(Clone)]
pub(super) struct ConsumerId {
    stream: String,
    name: String,
}

impl fmt::Display for ConsumerId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.stream, self.name)
    }
}

impl JetStream {
    pub(super) fn consumer_of(&self, subscription: &Subscription) -> ConsumerId {
        ConsumerId {
            stream: self.stream_name(&subscription.stream),
            name: subscription.name.clone(),
        }
    }

    /// See [`Bus::subscribe`](crate::bus::Bus::subscribe).
    pub(super) async fn prepare_durable(
        &self,
        subscription: &Subscription,
    ) -> BusResult<ConsumerState> {
        let id = self.consumer_of(subscription);
        let call = format!("CONSUMER.INFO.{id}");
        let absent = ErrorCode::CONSUMER_NOT_FOUND;
        let found: Option<ConsumerInfo> = self.api.look_up(&call, &NO_ARGUMENTS, absent).await?;

        let Some(info) = found else {
            let info = create(&self.api, &id, json!(durable_settings(subscription))).await?;
            return Ok(info.state());
        };

        let existing = info.state();
        let wanted = subscription.filters_over(&existing.filters);
        if wanted == existing.filters {
            return Ok(existing);
        }
        let mut settings = info.config;
        settings["filter_subjects"] = json!(wanted);
        Ok(create(&self.api, &id, settings).await?.state())
    }

    pub(super) async fn open_durable(&self, subscription: &Subscription) -> BusResult<Pull> {
        let id = self.consumer_of(subscription);
        let stuck = self.stuck_messages(&subscription.stream, &id).await?;
        Pull::shared(&self.api, &id, stuck).await
    }

    /// See [`Bus::read_any_copy`](crate::bus::Bus::read_any_copy).
    pub(super) async fn open_temporary(
        &self,
        stream: &Stream,
        after: u64,
        filters: &[String],
    ) -> BusResult<Pull> {
        let id = ConsumerId {
            stream: self.stream_name(stream),
            name: format!("{}-{}", self.service, uuid::Uuid::now_v7().simple()),
        };
        let settings = consumer::Config {
            name: Some(id.name.clone()),
            deliver_policy: deliver_policy(Start::Sequence(after.saturating_add(1))),
            filter_subjects: filters.to_vec(),
            ack_policy: AckPolicy::None,
            memory_storage: true,
            num_replicas: 1,
            inactive_threshold: INACTIVE_THRESHOLD,
            ..Default::default()
        };

        // The guard comes first, since the server may create the consumer though no answer arrives.
        let consumer = TemporaryConsumer {
            api: self.api.clone(),
            id,
        };
        let info = create(&self.api, &consumer.id, json!(settings)).await?;
        Pull::in_order(&self.api, consumer, info.num_pending).await
    }

    /// If a malformed message holds a consumer up, fetches that message, and those that were lost
    /// behind it when the connection broke.
    async fn stuck_messages(
        &self,
        stream: &Stream,
        id: &ConsumerId,
    ) -> BusResult<Vec<StoredMessage>> {
        let call = format!("CONSUMER.INFO.{id}");
        let info: ConsumerInfo = self.api.call(&call, &NO_ARGUMENTS).await?;
        let consumer = info.state();
        if consumer.acknowledged >= consumer.delivered || consumer.backlog == 0 {
            return Ok(Vec::new());
        }

        let filters: Vec<String> = consumer.filters.into_iter().collect();
        // An error is ignored here. A user who may only consume from another team's stream cannot
        // fetch from it, and can still pull.
        let oldest = crawl(self, stream, consumer.acknowledged, &filters, 1)
            .await
            .unwrap_or_default();
        if !oldest.iter().any(|stored| stored.is_malformed) {
            return Ok(Vec::new());
        }

        let mut stuck = Vec::new();
        for stored in crawl(self, stream, consumer.acknowledged, &filters, IN_FLIGHT).await? {
            if stored.sequence <= consumer.delivered {
                // Of a receipt's numbers, the server needs only the stream's sequence.
                let receipt = format!("$JS.ACK.{id}.1.{}.1.0.0", stored.sequence);
                stuck.push(stored.delivered(1, Some(receipt.into())));
            }
        }
        Ok(stuck)
    }
}

fn durable_settings(subscription: &Subscription) -> consumer::Config {
    let filters = subscription.filters_over(&BTreeSet::new());
    consumer::Config {
        durable_name: Some(subscription.name.clone()),
        deliver_policy: deliver_policy(subscription.start),
        filter_subjects: filters.into_iter().collect(),
        ack_policy: AckPolicy::Explicit,
        ack_wait: ACK_WAIT,
        max_ack_pending: MAX_ACK_PENDING,
        ..Default::default()
    }
}

fn deliver_policy(start: Start) -> DeliverPolicy {
    match start {
        Start::Sequence(0 | 1) => DeliverPolicy::All,
        Start::Sequence(start_sequence) => DeliverPolicy::ByStartSequence { start_sequence },
        Start::Time(time) => DeliverPolicy::ByStartTime {
            start_time: SystemTime::from(time).into(),
        },
        Start::New => DeliverPolicy::New,
    }
}

#[derive(Deserialize)]
struct ConsumerInfo {
    created: Timestamp,
    /// As the server wrote it, so that an update keeps every setting that an operator has made.
    config: Value,
    delivered: Position,
    ack_floor: Position,
    num_pending: u64,
    num_ack_pending: u64,
}

#[derive(Deserialize)]
struct Position {
    stream_seq: u64,
}

impl ConsumerInfo {
    fn state(&self) -> ConsumerState {
        ConsumerState {
            created: self.created,
            delivered: self.delivered.stream_seq,
            acknowledged: self.ack_floor.stream_seq,
            backlog: self.num_pending + self.num_ack_pending,
            filters: BTreeSet::deserialize(&self.config["filter_subjects"]).unwrap_or_default(),
        }
    }
}

/// Creates or updates a consumer. If the server, the account or the stream rules a setting out, it
/// tries again with that setting left to them.
async fn create(api: &Api, id: &ConsumerId, mut settings: Value) -> BusResult<ConsumerInfo> {
    let call = format!("CONSUMER.CREATE.{id}");
    loop {
        let request = json!({ "stream_name": id.stream, "config": settings });
        let error = match api.try_call(&call, &request).await? {
            Ok(info) => return Ok(info),
            Err(error) => error,
        };

        let relaxed = relax(settings.clone(), &id.name, error.error_code());
        if relaxed == settings {
            return Err(call_refused(&call, error));
        }
        settings = relaxed;
    }
}

/// The settings to try after a refusal. They are unchanged if nothing would help. A zero leaves a
/// setting to the server.
fn relax(mut settings: Value, name: &str, refusal: ErrorCode) -> Value {
    match refusal {
        ErrorCode::CONSUMER_MAX_PENDING_ACK_EXCESS => settings["max_ack_pending"] = json!(0),
        ErrorCode::CONSUMER_INACTIVE_THRESHOLD_EXCESS => {
            settings["inactive_threshold"] = json!(0);
        }
        // A work queue holds only what nobody has acknowledged, and its consumer must start with
        // all of that.
        ErrorCode::CONSUMER_WQ_CONSUMER_NOT_DELIVER_ALL => {
            settings["deliver_policy"] = json!("all");
            settings["opt_start_seq"] = json!(0);
            settings["opt_start_time"] = Value::Null;
        }
        // Only a durable consumer takes its number of replicas from its stream. A reader's consumer
        // is still deleted once it is inactive.
        ErrorCode::NO_LIMITS | ErrorCode::CONSUMER_REPLICAS_SHOULD_MATCH_STREAM => {
            settings["num_replicas"] = json!(0);
            settings["durable_name"] = json!(name);
        }
        _ => {}
    }
    settings
}

pub(super) async fn delete(api: &Api, id: &ConsumerId) -> BusResult<()> {
    let call = format!("CONSUMER.DELETE.{id}");
    let _: IgnoredAny = api.call(&call, &NO_ARGUMENTS).await?;
    Ok(())
}

/// Deletes a reader's consumer when it is dropped. If that fails, the server deletes the consumer
/// once it is inactive.
pub(super) struct TemporaryConsumer {
    api: Api,
    pub id: ConsumerId,
}

impl Drop for TemporaryConsumer {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let api = self.api.clone();
            let id = self.id.clone();
            runtime.spawn(async move { delete(&api, &id).await });
        }
    }
}
