//! The flaws that a bus can have: it acknowledges too early, hides messages, or misdescribes a
//! stream.

use std::sync::Arc;

use async_nats::Subject;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use pavane_protocol::Topic;

use super::Flaw;
use crate::bus::{
    Ack, Bus, BusResult, ConsumerState, Feed, Message, PeerMessage, PeerReply, SendError, Start,
    StoredMessage, Stream, StreamState, Subscription,
};

pub(super) fn wrap(inner: Arc<dyn Bus>, flaw: Flaw) -> Arc<dyn Bus> {
    Arc::new(FlawedBus { inner, flaw })
}

struct FlawedBus {
    inner: Arc<dyn Bus>,
    flaw: Flaw,
}

#[async_trait]
impl Bus for FlawedBus {
    async fn state(&self, stream: &Stream) -> BusResult<StreamState> {
        let mut state = self.inner.state(stream).await?;
        if self.flaw == Flaw::PurgeIsExpiry && *stream == Stream::Events {
            state.evicts = true;
        }
        Ok(state)
    }

    async fn find(
        &self,
        stream: &Stream,
        start: Start,
        filter: &str,
    ) -> BusResult<Option<StoredMessage>> {
        // Such a request would also bring back what a follower had left out.
        let hides_requests = matches!(self.flaw, Flaw::DamageIgnored | Flaw::TrustsFollowers);
        if hides_requests && filter.ends_with(Topic::Notice("missing").filter().as_str()) {
            return Ok(None);
        }
        self.inner.find(stream, start, filter).await
    }

    async fn read(
        &self,
        stream: &Stream,
        start: Start,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        match (self.flaw, stream, start) {
            (Flaw::TrustsFollowers, Stream::Events, Start::Sequence(first)) => {
                let after = first.saturating_sub(1);
                self.inner.read_any_copy(stream, after, filters).await
            }
            (Flaw::NoForeignAuditor, Stream::Foreign(_), _) => {
                self.inner.read(stream, Start::New, filters).await
            }
            _ => self.inner.read(stream, start, filters).await,
        }
    }

    async fn pull(&self, subscription: &Subscription) -> BusResult<Box<dyn Feed>> {
        let feed = self.inner.pull(subscription).await?;
        if self.flaw != Flaw::AckBeforeCommit {
            return Ok(feed);
        }
        Ok(Box::new(AcksAtOnce {
            feed,
            bus: self.inner.clone(),
        }))
    }

    // The remaining methods have no flaws.

    fn max_payload(&self) -> usize {
        self.inner.max_payload()
    }

    fn is_connected(&self) -> bool {
        self.inner.is_connected()
    }

    async fn prepare(&self, stream: &Stream) -> BusResult<()> {
        self.inner.prepare(stream).await
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError> {
        self.inner.publish(messages).await
    }

    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64> {
        self.inner.append(after, body).await
    }

    async fn trim(&self, before: u64) -> BusResult<()> {
        self.inner.trim(before).await
    }

    async fn first_hole(&self, state: &StreamState) -> BusResult<u64> {
        self.inner.first_hole(state).await
    }

    async fn get(&self, stream: &Stream, sequence: u64) -> BusResult<Option<StoredMessage>> {
        self.inner.get(stream, sequence).await
    }

    async fn read_any_copy(
        &self,
        stream: &Stream,
        after: u64,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        self.inner.read_any_copy(stream, after, filters).await
    }

    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState> {
        self.inner.subscribe(subscription).await
    }

    async fn unsubscribe(&self, subscription: &Subscription) -> BusResult<()> {
        self.inner.unsubscribe(subscription).await
    }

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack) {
        self.inner.acknowledge(receipts, ack).await;
    }

    async fn broadcast(&self, note: Bytes) {
        self.inner.broadcast(note).await;
    }

    async fn ask(&self, question: Bytes) -> BusResult<PeerReply> {
        self.inner.ask(question).await
    }

    async fn listen(&self) -> BusResult<BoxStream<'static, PeerMessage>> {
        self.inner.listen().await
    }

    async fn answer(&self, to: Subject, answer: Bytes) {
        self.inner.answer(to, answer).await;
    }

    async fn flush(&self) {
        self.inner.flush().await;
    }
}

/// A feed that acknowledges each message before the runtime has seen it.
struct AcksAtOnce {
    feed: Box<dyn Feed>,
    bus: Arc<dyn Bus>,
}

#[async_trait]
impl Feed for AcksAtOnce {
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>> {
        let batch = self.feed.next(ask_for_more).await?;
        if !batch.is_empty() {
            let receipts = batch
                .iter()
                .filter_map(|stored| stored.receipt.clone())
                .collect();
            self.bus.acknowledge(receipts, Ack::Done).await;
        }
        Ok(batch)
    }

    fn is_at_end(&self) -> bool {
        self.feed.is_at_end()
    }
}
