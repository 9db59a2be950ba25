//! One replica's connection to the broker in memory. Each request can meet the faults of the
//! replica's process.

mod feed;

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use pavane_protocol::Name;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use self::feed::MemoryFeed;
use super::broker::{Broker, BrokerState, Listener};
use super::environment::RandomFault;
use super::process::{Process, Server};
use crate::bus::{
    Ack, Bus, BusResult, ConsumerState, Feed, Message, PeerMessage, PeerReply, Reader, SendError,
    Start, StoredMessage, Stream, StreamState, Subscription,
};
use crate::{Error, ErrorKind};

/// The default of a NATS server.
const MAX_PAYLOAD: usize = 1 << 20;
/// How long a replica waits for another to answer its question.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct MemoryBus {
    pub broker: Arc<Broker>,
    pub process: Arc<Process>,
    pub service: Name,
}

fn unavailable(message: &str) -> Error {
    Error::new(ErrorKind::BrokerUnavailable, message)
}

fn unreachable() -> Error {
    unavailable("the broker cannot be reached")
}

impl MemoryBus {
    fn name(&self, stream: &Stream) -> Name {
        match stream {
            Stream::Events => Broker::EVENTS.into(),
            Stream::Journal => Name::from("journal-") + &self.service,
            Stream::Foreign(name) => name.clone(),
        }
    }

    /// Makes a request. The replica may crash on the way there or back, and the answer may be lost.
    async fn request<T>(
        &self,
        serve: impl FnOnce(&mut BrokerState) -> BusResult<T>,
    ) -> BusResult<T> {
        if !self.process.send_request(Server::Broker).await {
            return Err(unreachable());
        }
        let answer = serve(&mut self.broker.state.lock())?;

        self.process.fault_point().await;
        if self.loses_message() {
            return Err(unavailable("the answer was lost"));
        }
        Ok(answer)
    }

    /// Decides whether one message between the replica and the broker is lost.
    fn loses_message(&self) -> bool {
        let environment = &self.process.environment;
        environment.should_inject(RandomFault::AnswerLost)
    }

    /// A full event stream still takes an event here and there, as old ones expire.
    fn has_no_room_for(&self, message: &Message) -> bool {
        self.broker.state.lock().is_full
            && message.subject.starts_with(Broker::NAMESPACE)
            && !self.process.environment.one_in(4)
    }

    /// The service's other replicas, as far as they can be reached.
    fn peers<'a>(&'a self, state: &'a BrokerState) -> impl Iterator<Item = &'a Listener> {
        state.listeners.iter().filter(|other| {
            other.service == self.service
                && !Arc::ptr_eq(&other.process, &self.process)
                && is_online(&other.process)
        })
    }

    /// Sends a question to every peer, and returns where the first answer will come, unless nobody
    /// listens.
    fn send_question(&self, question: &Bytes) -> Option<oneshot::Receiver<Bytes>> {
        let mut state = self.broker.state.lock();
        let reply_to = Subject::from(state.askers.len().to_string());

        let mut is_heard = false;
        for peer in self.peers(&state) {
            let message = PeerMessage::Question {
                body: question.clone(),
                reply_to: reply_to.clone(),
            };
            is_heard |= peer.inbox.send(message).is_ok();
        }
        if !is_heard {
            return None;
        }

        let (sender, answer) = oneshot::channel();
        state.askers.push(Some(sender));
        Some(answer)
    }
}

fn is_online(process: &Process) -> bool {
    !process.killed.is_cancelled() && process.outage(Server::Broker).is_none()
}

#[async_trait]
impl Bus for MemoryBus {
    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    /// A replica cannot tell that a silent connection is down.
    fn is_connected(&self) -> bool {
        match self.process.outage(Server::Broker) {
            Some(outage) => outage.is_silent,
            None => true,
        }
    }

    async fn prepare(&self, stream: &Stream) -> BusResult<()> {
        self.request(|state| {
            state.stream_or_new(self.name(stream), self.broker.now());
            Ok(())
        })
        .await
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError> {
        // When an answer is lost, in half of the cases one of the messages is lost too. Those
        // behind it still arrive.
        let loses_answer = self.loses_message();
        let mut lost_index = None;
        if loses_answer {
            let bound = 2 * messages.len() as u64;
            lost_index = Some(self.process.environment.below(bound) as usize);
        }

        let mut highest = 0;
        let mut was_full = false;
        for (index, message) in messages.into_iter().enumerate() {
            if !self.process.send_request(Server::Broker).await {
                return Err(SendError::Unavailable(unreachable().to_string().into()));
            }
            if self.has_no_room_for(&message) {
                was_full = true;
            } else if lost_index != Some(index) {
                highest = highest.max(self.broker.publish(message));
            }
        }

        self.process.fault_point().await;
        if was_full {
            return Err(SendError::Full("the stream is full".into()));
        }
        if loses_answer {
            return Err(SendError::Unavailable("an answer was lost".into()));
        }
        Ok(highest)
    }

    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64> {
        self.request(|state| {
            let journal = state.stream(&self.name(&Stream::Journal))?;
            if journal.last != after {
                return Err(Error::new(ErrorKind::BrokerRefused, "wrong last sequence"));
            }
            Ok(journal.push(self.broker.now(), Message::plain(String::new(), "", body)))
        })
        .await
    }

    async fn trim(&self, before: u64) -> BusResult<()> {
        self.request(|state| {
            let journal = state.stream(&self.name(&Stream::Journal))?;
            journal.messages.retain(|&sequence, _| sequence >= before);
            Ok(())
        })
        .await
    }

    async fn state(&self, stream: &Stream) -> BusResult<StreamState> {
        self.request(|broker| {
            let mut state = broker.stream(&self.name(stream))?.state();
            state.epoch = Some(broker.restarts.to_string());
            state.now = Some(self.broker.now());
            if *stream == Stream::Events {
                state.max_age = broker.max_age;
            }
            Ok(state)
        })
        .await
    }

    async fn first_hole(&self, known: &StreamState) -> BusResult<u64> {
        self.request(|state| {
            let events = state.stream(Broker::EVENTS)?;
            let mut sequences = known.first..=events.last;
            let hole = sequences.find(|sequence| !events.messages.contains_key(sequence));
            Ok(hole.unwrap_or(1))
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
            let stream = state.stream(&self.name(stream))?;
            let after = stream.before(start);
            Ok(stream.matching(after, &filters).next().cloned())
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
        let open = |state: &mut BrokerState| {
            MemoryFeed::in_order(self.clone(), state, self.name(stream), after, filters)
        };
        Ok(Box::new(self.request(open).await?))
    }

    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState> {
        self.request(|state| {
            let now = self.broker.now();
            let stream = state.stream_or_new(self.name(&subscription.stream), now);
            Ok(stream.subscribe(subscription, now))
        })
        .await
    }

    async fn unsubscribe(&self, subscription: &Subscription) -> BusResult<()> {
        self.request(|state| {
            let stream = state.stream(&self.name(&subscription.stream))?;
            stream.consumers.remove(&subscription.name);
            Ok(())
        })
        .await
    }

    async fn pull(&self, subscription: &Subscription) -> BusResult<Box<dyn Feed>> {
        let stream = self.name(&subscription.stream);
        let feed = MemoryFeed::of_consumer(self.clone(), stream, subscription.name.clone());
        Ok(Box::new(feed))
    }

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack) {
        self.process.fault_point().await;
        if self.process.outage(Server::Broker).is_some() {
            return;
        }
        // As on a real broker, a receipt names only a sequence, which after a loss may be another
        // message's.
        for receipt in &receipts {
            if !self.loses_message() {
                self.broker.acknowledge(receipt, ack);
            }
        }
    }

    async fn broadcast(&self, note: Bytes) {
        if !is_online(&self.process) || self.loses_message() {
            return;
        }
        for peer in self.peers(&self.broker.state.lock()) {
            let _ = peer.inbox.send(PeerMessage::Note(note.clone()));
        }
    }

    async fn ask(&self, question: Bytes) -> BusResult<PeerReply> {
        if !self.process.can_reach(Server::Broker).await {
            return Err(unreachable());
        }
        let Some(answer) = self.send_question(&question) else {
            return Ok(PeerReply::Nobody);
        };
        match timeout(PEER_TIMEOUT, answer).await {
            Ok(Ok(answer)) => Ok(PeerReply::Answer(answer)),
            _ => Ok(PeerReply::Silence),
        }
    }

    async fn listen(&self) -> BusResult<BoxStream<'static, PeerMessage>> {
        let (inbox, mut messages) = mpsc::unbounded_channel();
        let listeners = &mut self.broker.state.lock().listeners;
        listeners.retain(|listener| !listener.process.killed.is_cancelled());
        listeners.push(Listener {
            service: self.service.clone(),
            process: self.process.clone(),
            inbox,
        });
        Ok(futures_util::stream::poll_fn(move |cx| messages.poll_recv(cx)).boxed())
    }

    async fn answer(&self, to: Subject, answer: Bytes) {
        let askers = &mut self.broker.state.lock().askers;
        if let Ok(index) = to.parse::<usize>()
            && let Some(asker) = askers.get_mut(index).and_then(Option::take)
            && self.process.outage(Server::Broker).is_none()
        {
            let _ = asker.send(answer);
        }
    }

    async fn flush(&self) {}
}
