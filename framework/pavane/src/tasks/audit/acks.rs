//! Tells how far a consumer whose acks are trusted has read its stream.

use crate::Error;
use crate::bus::{Bus, ConsumerState, StreamState, Subscription, first_match};

/// The sequence up to which the consumer has acknowledged every message that its filters match. It
/// is at least `known_read_to`.
///
/// A consumer acknowledges only the messages that match, so its own count stays behind while the
/// stream takes others. One that has nothing waiting has also read up to `stream_last`, which must
/// be a sequence that the stream had reached before the consumer was asked.
pub(super) async fn acknowledged_to(
    bus: &dyn Bus,
    subscription: &Subscription,
    consumer: &ConsumerState,
    stream: &StreamState,
    known_read_to: u64,
    stream_last: u64,
) -> Result<u64, Error> {
    let acknowledged = consumer.acknowledged.max(known_read_to);
    if consumer.backlog > 0 || acknowledged >= stream_last {
        return Ok(acknowledged);
    }
    if !stream.is_replicated {
        return Ok(stream_last);
    }

    // The consumer may run on a node that is behind, and that has yet to see its next message.
    let filters: Vec<String> = consumer.filters.iter().cloned().collect();
    let after = acknowledged.max(consumer.delivered);
    match first_match(bus, &subscription.stream, after, &filters).await? {
        Some(next) => Ok(stream_last.min(next - 1)),
        None => Ok(stream_last),
    }
}
