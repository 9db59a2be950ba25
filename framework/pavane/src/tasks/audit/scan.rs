//! Reads a stretch of a stream.

use crate::Error;
use crate::bus::{Feed, Start, StoredMessage, Stream};
use crate::shared::Shared;

/// Batches are joined up to this size, since each may cost a wait for the journal.
const BATCH_MESSAGES: usize = 4096;
const BATCH_BYTES: usize = 8 << 20;

pub(super) struct Scan {
    /// `None` once the stretch is read.
    feed: Option<Box<dyn Feed>>,
    last: u64,
}

impl Scan {
    /// Every message of the event stream after `after`, up to `last`.
    pub async fn events(shared: &Shared, after: u64, last: u64) -> Result<Self, Error> {
        if after >= last {
            return Ok(Self { feed: None, last });
        }
        Self::open(
            shared,
            &Stream::Events,
            Start::Sequence(after + 1),
            last,
            &[],
        )
        .await
    }

    pub async fn open(
        shared: &Shared,
        stream: &Stream,
        start: Start,
        last: u64,
        filters: &[String],
    ) -> Result<Self, Error> {
        Ok(Self {
            feed: Some(shared.bus.read(stream, start, filters).await?),
            last,
        })
    }

    /// The next messages, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<StoredMessage>>, Error> {
        let mut batch: Vec<StoredMessage> = Vec::new();
        let mut bytes = 0;
        while batch.len() < BATCH_MESSAGES
            && bytes < BATCH_BYTES
            && let Some(feed) = &mut self.feed
        {
            if feed.is_at_end()
                || batch
                    .last()
                    .is_some_and(|stored| stored.sequence >= self.last)
            {
                self.feed = None;
            } else {
                let more = feed.next(true).await?;
                bytes += more
                    .iter()
                    .map(|stored| stored.message().body.len())
                    .sum::<usize>();
                batch.extend(more);
            }
        }
        if batch
            .last()
            .is_some_and(|stored| stored.sequence >= self.last)
        {
            self.feed = None;
        }
        batch.retain(|stored| stored.sequence <= self.last);
        Ok((!batch.is_empty()).then_some(batch))
    }
}
