//! One replica's connection to the broker in memory.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use pavane_protocol::Name;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use crate::Error;
use crate::ErrorKind;
use crate::bus::{
    Ack, Bus, BusResult, ConsumerState, Feed, Message, PeerMessage, PeerReply, Reader, SendError,
    Start, StoredMessage, Stream, StreamState, Subscription,
};
use crate::testing::broker::{Broker, Follower, Listener, State};
use crate::testing::world::{Mishap, Server, Site};

#[derive(Clone)]
pub(crate) struct MemoryBus {
    pub broker: Arc<Broker>,
    pub site: Arc<Site>,
    pub service: Name,
}

fn unreachable() -> Error {
    Error::new(ErrorKind::BrokerUnavailable, "the broker cannot be reached")
}

impl MemoryBus {
    fn name(&self, stream: &Stream) -> Name {
        match stream {
            Stream::Events => Broker::EVENTS.into(),
            Stream::Journal => Name::from("journal-") + &self.service,
            Stream::Foreign(name) => name.clone(),
        }
    }

    /// A request, on whose way there and back the replica may crash or the answer be lost.
    async fn request<T>(&self, serve: impl FnOnce(&mut State) -> BusResult<T>) -> BusResult<T> {
        if !self.site.reach(Server::Broker).await {
            return Err(unreachable());
        }
        let answer = serve(&mut self.broker.state.lock())?;
        self.site.pass().await;
        if self.site.world.strikes(Mishap::AnswerLost) {
            Err(Error::new(
                ErrorKind::BrokerUnavailable,
                "the answer was lost",
            ))
        } else {
            Ok(answer)
        }
    }

    fn peers<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Listener> {
        state.listeners.iter().filter(|other| {
            other.service == self.service
                && !Arc::ptr_eq(&other.site, &self.site)
                && !other.site.killed.is_cancelled()
                && other.site.outage(Server::Broker).is_none()
        })
    }
}

#[async_trait]
impl Bus for MemoryBus {
    fn max_payload(&self) -> usize {
        1 << 20
    }

    fn is_connected(&self) -> bool {
        self.site
            .outage(Server::Broker)
            .is_none_or(|outage| outage.is_silent)
    }

    async fn prepare(&self, stream: &Stream) -> BusResult<()> {
        self.request(|state| Ok(_ = state.stream_or_new(self.name(stream), self.broker.now())))
            .await
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError> {
        let world = &self.site.world;
        // The one whose answer is lost may be lost itself, which does not stop those behind it.
        let unanswered = world
            .strikes(Mishap::AnswerLost)
            .then(|| world.below(2 * messages.len() as u64));
        let mut highest = 0;
        let mut is_refused = false;
        for (at, message) in (0..).zip(messages) {
            if !self.site.reach(Server::Broker).await {
                return Err(SendError::Unavailable(unreachable().to_string().into()));
            }
            if self.broker.state.lock().is_full
                && message.subject.starts_with(Broker::NAMESPACE)
                && !world.one_in(4)
            {
                is_refused = true;
            } else if unanswered != Some(at) {
                highest = highest.max(self.broker.publish(message, true));
            }
        }
        self.site.pass().await;
        if is_refused {
            return Err(SendError::Full("the stream is full".into()));
        }
        unanswered.map_or(Ok(highest), |_| {
            Err(SendError::Unavailable("an answer was lost".into()))
        })
    }

    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64> {
        self.request(|state| match state.stream(&self.name(&Stream::Journal))? {
            journal if journal.last == after => {
                Ok(journal.push(self.broker.now(), Message::plain(String::new(), "", body)))
            }
            _ => Err(Error::new(
                ErrorKind::BrokerUnavailable,
                "wrong last sequence",
            )),
        })
        .await
    }

    async fn trim(&self, before: u64) -> BusResult<()> {
        self.request(|state| {
            state
                .stream(&self.name(&Stream::Journal))
                .map(|log| log.messages.retain(|&sequence, _| sequence >= before))
        })
        .await
    }

    async fn state(&self, stream: &Stream) -> BusResult<StreamState> {
        self.request(|state| {
            let epoch = Some(state.life.to_string());
            let max_age = state.max_age.filter(|_| *stream == Stream::Events);
            Ok(StreamState {
                epoch,
                max_age,
                now: Some(self.broker.now()),
                ..state.stream(&self.name(stream))?.state()
            })
        })
        .await
    }

    async fn first_hole(&self, known: &StreamState) -> BusResult<u64> {
        self.request(|state| {
            let log = state.stream(Broker::EVENTS)?;
            Ok((known.first..=log.last)
                .find(|sequence| !log.messages.contains_key(sequence))
                .unwrap_or(1))
        })
        .await
    }

    async fn get(&self, stream: &Stream, sequence: u64) -> BusResult<Option<StoredMessage>> {
        self.request(|state| Ok(state.stream(&self.name(stream))?.get(sequence).cloned()))
            .await
    }

    async fn find(
        &self,
        stream: &Stream,
        start: Start,
        filter: &str,
    ) -> BusResult<Option<StoredMessage>> {
        let filters = [filter.to_owned()];
        self.request(|state| {
            let log = state.stream(&self.name(stream))?;
            Ok(log.matching(log.before(start), &filters).next().cloned())
        })
        .await
    }

    async fn read(
        &self,
        stream: &Stream,
        start: Start,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        Reader::open(self.clone(), stream, start, filters).await
    }

    async fn read_any_copy(
        &self,
        stream: &Stream,
        after: u64,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        let stream = self.name(stream);
        self.request(|state| {
            let life = state.life;
            let log = state.stream(&stream)?;
            // One node in three is the follower.
            let follower = log.follower.filter(|_| self.site.world.below(3) == 0);
            let end = log.end_at(follower);
            let is_at_end = log
                .matching(after, filters)
                .next()
                .is_none_or(|next| next.sequence > end);
            let from = Source::InOrder {
                after,
                filters: filters.into(),
                follower,
            };
            Ok(Box::new(MemoryFeed {
                bus: self.clone(),
                stream,
                life,
                is_at_end,
                from,
            }) as Box<dyn Feed>)
        })
        .await
    }

    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState> {
        self.request(|state| {
            let now = self.broker.now();
            Ok(state
                .stream_or_new(self.name(&subscription.stream), now)
                .subscribe(subscription, now))
        })
        .await
    }

    async fn unsubscribe(&self, subscription: &Subscription) -> BusResult<()> {
        self.request(|state| {
            Ok(_ = state
                .stream(&self.name(&subscription.stream))?
                .consumers
                .remove(&subscription.name))
        })
        .await
    }

    async fn pull(&self, subscription: &Subscription) -> BusResult<Box<dyn Feed>> {
        let (stream, life) = (
            self.name(&subscription.stream),
            self.broker.state.lock().life,
        );
        Ok(Box::new(MemoryFeed {
            bus: self.clone(),
            stream,
            life,
            is_at_end: false,
            from: Source::Durable(subscription.name.clone()),
        }))
    }

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack) {
        self.site.pass().await;
        if self.site.outage(Server::Broker).is_some() {
            return;
        }
        // Like a real ack, it names only a sequence, which after a loss may be another message's.
        receipts
            .iter()
            .filter(|_| !self.site.world.strikes(Mishap::AnswerLost))
            .for_each(|receipt| self.broker.acknowledge(receipt, ack));
    }

    async fn broadcast(&self, note: Bytes) {
        let is_heard =
            !self.site.killed.is_cancelled() && self.site.outage(Server::Broker).is_none();
        if is_heard && !self.site.world.strikes(Mishap::AnswerLost) {
            self.peers(&self.broker.state.lock())
                .for_each(|peer| _ = peer.inbox.send(PeerMessage::Note(note.clone())));
        }
    }

    async fn ask(&self, question: Bytes) -> BusResult<PeerReply> {
        if !self.site.is_through(Server::Broker).await {
            return Err(unreachable());
        }
        let (sender, answer) = oneshot::channel();
        {
            let mut state = self.broker.state.lock();
            let address = Subject::from(state.askers.len().to_string());
            if self
                .peers(&state)
                .filter(|peer| {
                    peer.inbox
                        .send(PeerMessage::Question {
                            body: question.clone(),
                            reply_to: address.clone(),
                        })
                        .is_ok()
                })
                .count()
                == 0
            {
                return Ok(PeerReply::Nobody);
            }
            state.askers.push(Some(sender));
        }
        Ok(timeout(Duration::from_secs(2), answer)
            .await
            .ok()
            .and_then(Result::ok)
            .map_or(PeerReply::Silence, PeerReply::Answer))
    }

    async fn listen(&self) -> BusResult<BoxStream<'static, PeerMessage>> {
        let (inbox, mut messages) = mpsc::unbounded_channel();
        let listeners = &mut self.broker.state.lock().listeners;
        listeners.retain(|listener| !listener.site.killed.is_cancelled());
        listeners.push(Listener {
            service: self.service.clone(),
            site: self.site.clone(),
            inbox,
        });
        Ok(futures_util::stream::poll_fn(move |cx| messages.poll_recv(cx)).boxed())
    }

    async fn answer(&self, to: Subject, answer: Bytes) {
        let asker = to
            .parse::<usize>()
            .ok()
            .and_then(|at| self.broker.state.lock().askers.get_mut(at)?.take());
        if let Some(asker) = asker.filter(|_| self.site.outage(Server::Broker).is_none()) {
            let _ = asker.send(answer);
        }
    }

    async fn flush(&self) {}
}

enum Source {
    Durable(String),
    InOrder {
        after: u64,
        filters: Vec<String>,
        follower: Option<Follower>,
    },
}

struct MemoryFeed {
    bus: MemoryBus,
    stream: Name,
    /// A restart of the broker ends it.
    life: u64,
    from: Source,
    is_at_end: bool,
}

impl MemoryFeed {
    fn take(&mut self) -> BusResult<Vec<StoredMessage>> {
        let mut state = self.bus.broker.state.lock();
        if state.life != self.life {
            return Err(Error::new(
                ErrorKind::BrokerUnavailable,
                "the broker restarted",
            ));
        }
        let log = state.stream(&self.stream)?;
        match &mut self.from {
            Source::Durable(consumer) => log.deliver(&self.stream, consumer, &self.bus.site.world),
            Source::InOrder {
                after,
                filters,
                follower,
            } => {
                let end = log.end_at(*follower);
                let held = log
                    .matching(*after, filters)
                    .take_while(|stored| stored.sequence <= end);
                let batch = Vec::from_iter(held.take(256).cloned());
                self.is_at_end = batch.len() < 256;
                *after = if self.is_at_end {
                    end.max(*after)
                } else {
                    batch.last().map_or(*after, |last| last.sequence)
                };
                Ok(batch)
            }
        }
    }
}

#[async_trait]
impl Feed for MemoryFeed {
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>> {
        let (broker, expiry) = (
            self.bus.broker.clone(),
            Instant::now() + Duration::from_secs(1),
        );
        while ask_for_more && Instant::now() < expiry {
            if !self.bus.site.is_through(Server::Broker).await {
                return Err(unreachable());
            }
            let published = broker.published.notified();
            let batch = self.take()?;
            if !batch.is_empty() {
                self.bus.site.pass().await;
                return Ok(batch);
            }
            let _ = timeout_at(expiry, published).await;
        }
        Ok(Vec::new())
    }

    fn is_at_end(&self) -> bool {
        self.is_at_end
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::testing::world::World;

    /// A stream of ten messages, of which the even ones are on `pavane.even`. One node has only the first three.
    fn bus_with_a_follower(seed: u64) -> MemoryBus {
        let world = World::new(seed, None);
        let broker = Broker::new(world.clone());
        for number in 1..=10 {
            let subject = if number % 2 == 0 {
                "pavane.even"
            } else {
                "pavane.odd"
            };
            broker.publish(
                Message::plain(subject.into(), number, Default::default()),
                false,
            );
        }
        let follower = Follower {
            last: 3,
            catches_up: Instant::now() + Duration::from_secs(3600),
        };
        broker.state.lock().stream(Broker::EVENTS).unwrap().follower = Some(follower);
        MemoryBus {
            broker,
            site: Arc::new(Site {
                world,
                killed: Default::default(),
            }),
            service: "reader".into(),
        }
    }

    async fn sequences(mut feed: Box<dyn Feed>) -> Vec<u64> {
        let mut sequences = Vec::new();
        while !feed.is_at_end() {
            sequences.extend(
                feed.next(true)
                    .await
                    .unwrap()
                    .iter()
                    .map(|stored| stored.sequence),
            );
        }
        sequences
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_lands_on_a_follower_still_reaches_the_leaders_end() {
        let even = ["pavane.even".to_owned()];
        let mut cut_short = 0;
        for seed in 0..20 {
            let bus = bus_with_a_follower(seed);
            let copy = bus.read_any_copy(&Stream::Events, 0, &even).await.unwrap();
            cut_short += usize::from(sequences(copy).await == [2]);

            let filtered = bus
                .read(&Stream::Events, Start::Sequence(1), &even)
                .await
                .unwrap();
            assert_eq!(sequences(filtered).await, [2, 4, 6, 8, 10]);
            let past_the_follower = bus
                .read(&Stream::Events, Start::Sequence(8), &[])
                .await
                .unwrap();
            assert_eq!(sequences(past_the_follower).await, [8, 9, 10]);
        }
        assert!(cut_short > 0, "no reader landed on the follower");
    }
}
