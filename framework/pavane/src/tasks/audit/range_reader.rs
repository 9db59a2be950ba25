//! Reads a stream up to a given sequence, in large batches.

use crate::Error;
use crate::bus::{Bus, Feed, Start, StoredMessage, Stream};

/// What the broker delivers is joined into batches of up to this size, since handling a batch may
/// cost a wait for the journal.
const BATCH_MESSAGES: usize = 4096;
const BATCH_BYTES: usize = 8 << 20;

/// Reads a range of a stream once, apart from any durable consumer.
pub(super) struct RangeReader {
    /// It is dropped as soon as the range has been read.
    feed: Option<Box<dyn Feed>>,
    last: u64,
}

impl RangeReader {
    /// Reads every message of the event stream after the sequence `after`, up to `last`.
    pub async fn events(bus: &dyn Bus, after: u64, last: u64) -> Result<Self, Error> {
        if after >= last {
            return Ok(Self { feed: None, last });
        }
        Self::open(bus, &Stream::Events, Start::Sequence(after + 1), last, &[]).await
    }

    /// Reads the messages that match any of the filters, or all messages if there is no filter.
    pub async fn open(
        bus: &dyn Bus,
        stream: &Stream,
        start: Start,
        last: u64,
        filters: &[String],
    ) -> Result<Self, Error> {
        let feed = bus.read(stream, start, filters).await?;
        Ok(Self {
            feed: Some(feed),
            last,
        })
    }

    /// The next messages, or `None` at the end of the range.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<StoredMessage>>, Error> {
        let mut batch: Vec<StoredMessage> = Vec::new();
        let mut bytes = 0;
        while batch.len() < BATCH_MESSAGES && bytes < BATCH_BYTES {
            let Some(feed) = &mut self.feed else {
                break;
            };
            if feed.is_at_end() {
                self.feed = None;
                break;
            }
            for stored in feed.next(true).await? {
                bytes += stored.message().body.len();
                batch.push(stored);
            }
            if batch
                .last()
                .is_some_and(|stored| stored.sequence >= self.last)
            {
                self.feed = None;
            }
        }

        batch.retain(|stored| stored.sequence <= self.last);
        if batch.is_empty() {
            return Ok(None);
        }
        Ok(Some(batch))
    }
}
