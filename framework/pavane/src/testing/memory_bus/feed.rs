//! Reads messages from the broker in memory, through a durable consumer or in the stream's order.

use std::time::Duration;

use async_trait::async_trait;
use pavane_protocol::Name;
use tokio::time::{Instant, timeout_at};

use super::{MemoryBus, unavailable, unreachable};
use crate::bus::{BusResult, Feed, StoredMessage};
use crate::testing::broker::{BrokerState, Follower, MemoryStream};
use crate::testing::process::Server;

const MAX_BATCH: usize = 256;
/// A read that gets no message comes back empty after this.
const READ_EXPIRY: Duration = Duration::from_secs(1);

pub(super) struct MemoryFeed {
    bus: MemoryBus,
    stream: Name,
    /// How often the broker had restarted when the feed was opened. One more restart ends the feed.
    broker_restarts: u64,
    source: Source,
}

enum Source {
    Consumer(String),
    InOrder(Cursor),
}

/// A reader's place in one node's copy of a stream.
struct Cursor {
    after: u64,
    filters: Vec<String>,
    /// The node, unless it is the stream's leader.
    follower: Option<Follower>,
    is_at_end: bool,
}

impl MemoryFeed {
    pub fn of_consumer(bus: MemoryBus, stream: Name, consumer: String) -> Self {
        let broker_restarts = bus.broker.state.lock().restarts;
        Self {
            bus,
            stream,
            broker_restarts,
            source: Source::Consumer(consumer),
        }
    }

    /// A feed of the messages after a sequence, from whichever of the stream's three nodes it lands
    /// on.
    pub fn in_order(
        bus: MemoryBus,
        state: &mut BrokerState,
        name: Name,
        after: u64,
        filters: &[String],
    ) -> BusResult<Self> {
        let broker_restarts = state.restarts;
        let stream = state.stream(&name)?;
        let follower = match stream.follower {
            Some(follower) if bus.process.environment.one_in(3) => Some(follower),
            _ => None,
        };
        let is_at_end = match stream.matching(after, filters).next() {
            Some(next) => next.sequence > stream.end_at(follower),
            None => true,
        };

        let cursor = Cursor {
            after,
            filters: filters.to_vec(),
            follower,
            is_at_end,
        };
        Ok(Self {
            bus,
            stream: name,
            broker_restarts,
            source: Source::InOrder(cursor),
        })
    }

    /// The messages that are there now.
    fn take_batch(&mut self) -> BusResult<Vec<StoredMessage>> {
        let mut state = self.bus.broker.state.lock();
        if state.restarts != self.broker_restarts {
            return Err(unavailable("the broker restarted"));
        }

        let stream = state.stream(&self.stream)?;
        match &mut self.source {
            Source::Consumer(consumer) => {
                stream.deliver(&self.stream, consumer, &self.bus.process.environment)
            }
            Source::InOrder(cursor) => Ok(cursor.advance(stream)),
        }
    }
}

impl Cursor {
    fn advance(&mut self, stream: &MemoryStream) -> Vec<StoredMessage> {
        let end = stream.end_at(self.follower);
        let batch: Vec<StoredMessage> = stream
            .matching(self.after, &self.filters)
            .take_while(|stored| stored.sequence <= end)
            .take(MAX_BATCH)
            .cloned()
            .collect();

        self.is_at_end = batch.len() < MAX_BATCH;
        self.after = match batch.last() {
            Some(last) if !self.is_at_end => last.sequence,
            _ => self.after.max(end),
        };
        batch
    }
}

#[async_trait]
impl Feed for MemoryFeed {
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>> {
        let broker = self.bus.broker.clone();
        let expiry = Instant::now() + READ_EXPIRY;
        while ask_for_more && Instant::now() < expiry {
            if !self.bus.process.can_reach(Server::Broker).await {
                return Err(unreachable());
            }

            let published = broker.published.notified();
            let batch = self.take_batch()?;
            if !batch.is_empty() {
                self.bus.process.fault_point().await;
                return Ok(batch);
            }
            let _ = timeout_at(expiry, published).await;
        }
        Ok(Vec::new())
    }

    fn is_at_end(&self) -> bool {
        match &self.source {
            Source::Consumer(_) => false,
            Source::InOrder(cursor) => cursor.is_at_end,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bus::{Bus, Message, Start, Stream};
    use crate::testing::broker::Broker;
    use crate::testing::environment::Environment;
    use crate::testing::process::Process;

    /// A stream of ten messages, of which the even ones are on `pavane.even`. One node has only the
    /// first three.
    fn bus_with_a_follower(seed: u64) -> MemoryBus {
        let environment = Environment::new(seed);
        let broker = Broker::new(environment.clone());
        for number in 1..=10 {
            let subject = if number % 2 == 0 {
                "pavane.even"
            } else {
                "pavane.odd"
            };
            broker.store(Message::plain(subject.into(), number, Default::default()));
        }

        let follower = Follower {
            last: 3,
            catches_up: Instant::now() + Duration::from_secs(3600),
        };
        broker.state.lock().stream(Broker::EVENTS).unwrap().follower = Some(follower);
        MemoryBus {
            broker,
            process: Process::new(environment, Default::default()),
            service: "reader".into(),
        }
    }

    async fn sequences(feed: BusResult<Box<dyn Feed>>) -> Vec<u64> {
        let mut feed = feed.unwrap();
        let mut sequences = Vec::new();
        while !feed.is_at_end() {
            for stored in feed.next(true).await.unwrap() {
                sequences.push(stored.sequence);
            }
        }
        sequences
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_lands_on_a_follower_still_reaches_the_leaders_end() {
        let even = ["pavane.even".to_owned()];
        let mut landed_on_follower = false;
        for seed in 0..20 {
            let bus = bus_with_a_follower(seed);
            let copy = bus.read_any_copy(&Stream::Events, 0, &even).await;
            landed_on_follower |= sequences(copy).await == [2];

            let filtered = bus.read(&Stream::Events, Start::Sequence(1), &even).await;
            assert_eq!(sequences(filtered).await, [2, 4, 6, 8, 10]);
            let past_the_follower = bus.read(&Stream::Events, Start::Sequence(8), &[]).await;
            assert_eq!(sequences(past_the_follower).await, [8, 9, 10]);
        }
        assert!(landed_on_follower, "no reader landed on the follower");
    }
}
