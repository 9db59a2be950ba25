//! Fetches messages from a stream's leader one by one, to get past one that no consumer can deliver.
//!
//! NATS stores any header block, such as one with a space in a name, and subjects that are not UTF-8. The client takes
//! those for a broken connection, and reconnects without the message. A request for one message gives it as data.

use super::reader::EVERY_SUBJECT;
use super::{Bus, BusResult, Start, StoredMessage, Stream};

/// As much as a consumer can have on its way when the connection breaks.
pub(super) const IN_FLIGHT: usize = 1024;
const IN_FLIGHT_BYTES: usize = 8 << 20;

/// Up to `most` of the matching messages after `after`, in order. With no filters, every message matches.
pub(super) async fn crawl(
    bus: &dyn Bus,
    stream: &Stream,
    after: u64,
    filters: &[String],
    most: usize,
) -> BusResult<Vec<StoredMessage>> {
    let every_subject = [EVERY_SUBJECT.to_owned()];
    // The next message of each filter.
    let mut heads = Vec::new();
    for filter in if filters.is_empty() {
        &every_subject
    } else {
        filters
    } {
        heads.push((
            filter,
            bus.find(stream, Start::Sequence(after + 1), filter).await?,
        ));
    }
    let mut found = Vec::new();
    let mut bytes = 0;
    while found.len() < most
        && bytes < IN_FLIGHT_BYTES
        && let Some(next) = heads
            .iter()
            .filter_map(|(_, head)| head.clone())
            .min_by_key(|stored| stored.sequence)
    {
        for (filter, head) in &mut heads {
            if head
                .as_ref()
                .is_some_and(|stored| stored.sequence == next.sequence)
            {
                *head = bus
                    .find(stream, Start::Sequence(next.sequence + 1), filter)
                    .await?;
            }
        }
        bytes += next.message().body.len();
        found.push(next);
    }
    Ok(found)
}
