//! Asks NATS about the event stream and the service's consumer, at the start of a round.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Timestamp;

use crate::Error;
use crate::bus::{Bus, ConsumerState, Stream, StreamState, Subscription};
use crate::definition::ServiceDefinition;
use crate::handles::subscriptions::Subscriptions;
use crate::model::throttle::LogThrottle;
use crate::store::Store;

/// The log warns of a stream that has used this share of its limit.
const NEARLY_FULL: f64 = 0.8;
const WARNING_INTERVAL: Duration = Duration::from_secs(600);

/// The facts that a round goes by.
pub(super) struct Observation {
    /// The store's time.
    pub now: Timestamp,
    pub subscription: Subscription,
    /// This was asked before `stream`, so it may not know of the stream's latest messages.
    pub consumer: ConsumerState,
    pub stream: StreamState,
}

impl Observation {
    /// The broker's time, or else the store's.
    pub fn broker_time(&self) -> Timestamp {
        self.stream.now.unwrap_or(self.now)
    }

    /// The time by which to give up on old outbox rows. It is the earlier of the two clocks, so
    /// that a clock that runs ahead cannot make rows look older than they are.
    pub fn earlier_clock(&self) -> Timestamp {
        self.broker_time().min(self.now)
    }

    /// An observation for tests, at the store's time `now`.
    #[cfg(test)]
    pub fn of(now: Timestamp, stream: StreamState, consumer: ConsumerState) -> Self {
        let subscription = Subscription {
            stream: Stream::Events,
            name: "till".into(),
            filters: Default::default(),
            start: crate::bus::Start::New,
        };
        Self {
            now,
            subscription,
            consumer,
            stream,
        }
    }
}

/// Observes the event stream and the consumer, and makes either again if it is missing.
pub(crate) struct Observer {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub store: Arc<dyn Store>,
    pub subscriptions: Arc<Subscriptions>,
}

impl Observer {
    pub(super) async fn observe(&self) -> Result<Observation, Error> {
        let now = self.store.session().await?.now().await?;
        let subscription = self.subscriptions.events_of_every_build().await?;

        let answers = self.ask_broker(&subscription).await;
        if answers.is_err() {
            // The stream may be missing. This round still fails, and the next one sees the new
            // stream.
            self.bus.prepare(&Stream::Events).await?;
        }
        let (consumer, stream) = answers?;

        self.subscriptions
            .store_filters(&subscription, &consumer)
            .await?;
        Ok(Observation {
            now,
            subscription,
            consumer,
            stream,
        })
    }

    async fn ask_broker(
        &self,
        subscription: &Subscription,
    ) -> Result<(ConsumerState, StreamState), Error> {
        let consumer = if self.service.is_passive {
            ConsumerState::default()
        } else {
            self.bus.subscribe(subscription).await?
        };
        let stream = self.bus.state(&Stream::Events).await?;
        Ok((consumer, stream))
    }

    /// Deletes the consumer, and makes a new one at the end of the stream.
    pub(super) async fn replace_consumer(&self, seen: &mut Observation) -> Result<(), Error> {
        self.bus.unsubscribe(&seen.subscription).await?;
        seen.consumer = self.bus.subscribe(&seen.subscription).await?;
        Ok(())
    }

    pub(super) fn warn_if_nearly_full(&self, stream: &StreamState, throttle: &mut LogThrottle) {
        if stream.fullness >= NEARLY_FULL && throttle.allows(WARNING_INTERVAL) {
            let percent = (100.0 * stream.fullness).floor();
            tracing::warn!(
                service = %self.service.name,
                "the event stream is {percent}% full, and sagas stop when it is full: raise its \
                 limit, or lower its `max_age`"
            );
        }
    }
}
