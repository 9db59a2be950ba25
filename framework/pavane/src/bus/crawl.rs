//! Fetches messages from a stream's leader one by one, to get past one that no consumer can
//! deliver.
//!
//! NATS stores any header block, such as one with a space in a name, and subjects that are not
//! UTF-8. The client takes such a malformed message for a broken connection, and reconnects without
//! it. A request for a single message gets it as data, which the client does not parse.

use super::subjects::EVERY_SUBJECT;
use super::{Bus, BusResult, Start, StoredMessage, Stream};

/// A consumer can have this many messages on their way when the connection breaks.
pub(super) const IN_FLIGHT: usize = 1024;
const IN_FLIGHT_BYTES: usize = 8 << 20;

/// A filter, and the next message that matches it.
struct Cursor<'f> {
    filter: &'f str,
    next: Option<StoredMessage>,
}

/// Up to `limit` of the matching messages after `after`, in order. With no filters, every message
/// matches.
pub(super) async fn crawl(
    bus: &dyn Bus,
    stream: &Stream,
    after: u64,
    filters: &[String],
    limit: usize,
) -> BusResult<Vec<StoredMessage>> {
    let mut cursors = Vec::new();
    for filter in or_every_subject(filters) {
        let next = bus.find(stream, Start::Sequence(after + 1), filter).await?;
        cursors.push(Cursor { filter, next });
    }

    let mut found = Vec::new();
    let mut bytes = 0;
    while found.len() < limit && bytes < IN_FLIGHT_BYTES {
        let Some(message) = earliest(&cursors) else {
            break;
        };

        // Several filters may have matched this message.
        for cursor in &mut cursors {
            if cursor.next.as_ref().map(|next| next.sequence) == Some(message.sequence) {
                let start = Start::Sequence(message.sequence + 1);
                cursor.next = bus.find(stream, start, cursor.filter).await?;
            }
        }

        bytes += message.message().body.len();
        found.push(message);
    }
    Ok(found)
}

fn earliest(cursors: &[Cursor]) -> Option<StoredMessage> {
    cursors
        .iter()
        .filter_map(|cursor| cursor.next.as_ref())
        .min_by_key(|message| message.sequence)
        .cloned()
}

/// The filters, or the one that matches everything if there are none.
pub(super) fn or_every_subject(filters: &[String]) -> Vec<&str> {
    if filters.is_empty() {
        return vec![EVERY_SUBJECT];
    }
    filters.iter().map(String::as_str).collect()
}
