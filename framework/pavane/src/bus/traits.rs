//! What every broker provides: the bus, and the feeds that messages are read from.

use async_nats::Subject;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::{
    BusResult, ConsumerState, Message, SendError, Start, StoredMessage, Stream, StreamState,
    Subscription,
};

/// One replica's connection to the broker.
///
/// # Contract
///
/// - Every call ends within seconds, even if the broker is silent. A call that fails for lack of an
///   answer may have taken effect all the same.
/// - An error that is [transient](crate::model::error::Error::is_transient) may pass by itself. Any
///   other needs a person to change a setting or a permission.
/// - The broker can lose messages that it has confirmed, and then use their sequences again.
///   Sequences can be compared only while [`StreamState::epoch`] stays the same.
/// - Calls that return nothing may be lost without a sign.
#[async_trait]
pub(crate) trait Bus: Send + Sync {
    /// The most bytes of headers and body in one message.
    fn max_payload(&self) -> usize;

    /// It turns false once the server has said nothing for 9 s.
    fn is_connected(&self) -> bool;

    /// Creates the event stream or the journal if it is missing, and checks that its settings suit.
    async fn prepare(&self, stream: &Stream) -> BusResult<()>;

    /// Publishes the messages in order, waits until all are stored, and returns the highest of
    /// their sequences. After an error, any of them may be stored.
    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError>;

    /// Adds a message to the journal if the journal's last sequence is `after`, and returns the
    /// message's sequence.
    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64>;

    /// Deletes the journal's messages below a sequence.
    async fn trim(&self, before: u64) -> BusResult<()>;

    /// Fails while the stream has no leader.
    async fn state(&self, stream: &Stream) -> BusResult<StreamState>;

    /// A sequence below which the event stream has no hole, given that it has the holes that
    /// `state` counts. It is 1 if the first hole cannot be found.
    async fn first_hole(&self, state: &StreamState) -> BusResult<u64>;

    /// The message that the stream's leader holds at a sequence.
    async fn get(&self, stream: &Stream, sequence: u64) -> BusResult<Option<StoredMessage>>;

    /// The first message from `start` on that matches a filter, as the stream's leader holds it.
    async fn find(
        &self,
        stream: &Stream,
        start: Start,
        filter: &str,
    ) -> BusResult<Option<StoredMessage>>;

    /// Reads the matching messages in order, and misses none. With no filters it reads everything.
    async fn read(
        &self,
        stream: &Stream,
        start: Start,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>>;

    /// Reads one node's copy of the stream, which may end before the leader's. Only the
    /// implementation of [`Self::read`] should call this.
    async fn read_any_copy(
        &self,
        stream: &Stream,
        after: u64,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>>;

    /// Creates the consumer if it is missing, and gives it the filters of
    /// [`Subscription::filters_over`].
    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState>;

    /// Deletes the consumer.
    async fn unsubscribe(&self, subscription: &Subscription) -> BusResult<()>;

    /// Takes this replica's share of a consumer's messages. Each comes again until it is
    /// acknowledged, so they may come out of order.
    async fn pull(&self, subscription: &Subscription) -> BusResult<Box<dyn Feed>>;

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack);

    /// Sends a note to the service's other replicas, as far as they can be reached.
    async fn broadcast(&self, note: Bytes);

    /// Asks the service's other replicas, and returns the first answer.
    async fn ask(&self, question: Bytes) -> BusResult<PeerReply>;

    /// Hears the notes of the other replicas, and the questions that anyone asks the service.
    async fn listen(&self) -> BusResult<BoxStream<'static, PeerMessage>>;

    /// Answers a [`PeerMessage::Question`].
    async fn answer(&self, to: Subject, answer: Bytes);

    /// Sends what is buffered.
    async fn flush(&self);
}

/// The messages of one reader or consumer.
///
/// # Contract
///
/// - A feed fetches messages only when it is asked to. So none waits in a buffer while the time for
///   its acknowledgement runs out.
/// - After an error the feed is of no more use. Open another.
#[async_trait]
pub(crate) trait Feed: Send {
    /// The messages that have come. It returns none after a quiet second. Without `ask_for_more`,
    /// it only collects what is on the way already, and returns at once if nothing is.
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>>;

    /// Whether it knows of no more messages. For a feed from [`Bus::read`], this means that it has
    /// given all that the stream's leader held when the feed was opened, or when it last came back
    /// empty.
    fn is_at_end(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ack {
    /// The message is handled, and need not come again.
    Done,
    /// The message is still being handled. This restarts the wait before it is delivered again.
    Working,
}

/// What a replica hears from other processes.
pub(crate) enum PeerMessage {
    /// Another replica of the service has broadcast this.
    Note(Bytes),
    /// Anyone may ask. The answer goes to `reply_to`, through [`Bus::answer`].
    Question { body: Bytes, reply_to: Subject },
}

/// What came of asking a service's replicas.
pub(crate) enum PeerReply {
    /// No replica is listening.
    Nobody,
    /// A replica is listening, but none answered in time.
    Silence,
    Answer(Bytes),
}
