//! Reads a stream in order, up to the end that the stream's leader names.
//!
//! NATS serves a reader from any node that has a copy of the stream. A node that is catching up
//! says that nothing is pending when it reaches the end of its own copy. So the reader asks the
//! leader where to start and where the end is, and moves to another copy if its own stays behind.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::crawl::{IN_FLIGHT, crawl, or_every_subject};
use super::error::unavailable;
use super::subjects::EVERY_SUBJECT;
use super::{Bus, BusResult, Feed, Start, StoredMessage, Stream};
use crate::model::error::Error;

/// How long a copy may lack what the leader has, before the reader looks for another copy.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// NATS picks a copy at random. This many poor picks in a row mean that no copy can serve the
/// reader.
const MAX_MOVES: u32 = 10;

/// The sequence of the first matching message after `after` that the stream's leader holds. With no
/// filters, every message matches.
pub(crate) async fn first_match(
    bus: &dyn Bus,
    stream: &Stream,
    after: u64,
    filters: &[String],
) -> BusResult<Option<u64>> {
    let start = Start::Sequence(after + 1);
    let searches = or_every_subject(filters)
        .into_iter()
        .map(|filter| bus.find(stream, start, filter));
    let found = try_join_all(searches).await?;
    Ok(found.iter().flatten().map(|stored| stored.sequence).min())
}

/// The feed that [`Bus::read`] returns.
pub(crate) struct Reader<B> {
    bus: B,
    stream: Stream,
    filters: Vec<String>,
    /// The stream's epoch when the reader was opened.
    epoch: Option<String>,
    /// The feed from one node's copy of the stream.
    copy: Box<dyn Feed>,
    /// The copy has given all that it had.
    is_drained: bool,
    /// Every matching message up to this sequence has been given.
    passed: u64,
    /// The leader's last sequence when it was last asked: at the start, and after each quiet
    /// second.
    end: u64,
    /// When the copy was found to lack messages that the leader has.
    behind_since: Option<Instant>,
    /// How often the reader has moved to another copy since it last made progress.
    moves: u32,
}

impl<B: Bus + 'static> Reader<B> {
    pub async fn open(
        bus: B,
        stream: &Stream,
        start: Start,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        let state = bus.state(stream).await?;
        let passed = match start {
            Start::Sequence(sequence) => sequence.saturating_sub(1),
            Start::New => state.last,
            Start::Time(_) => match bus.find(stream, start, EVERY_SUBJECT).await? {
                Some(first) => first.sequence - 1,
                None => state.last,
            },
        };

        let copy = bus.read_any_copy(stream, passed, filters).await?;
        let mut reader = Self {
            bus,
            stream: stream.clone(),
            filters: filters.into(),
            epoch: state.epoch,
            is_drained: copy.is_at_end(),
            copy,
            passed,
            end: state.last,
            behind_since: None,
            moves: 0,
        };
        reader.compare_with_leader().await?;
        Ok(Box::new(reader))
    }

    /// If the copy is drained, finds out whether the leader has more, and leaves a copy that has
    /// been behind for too long.
    async fn compare_with_leader(&mut self) -> BusResult<()> {
        if self.is_drained && self.passed < self.end {
            let next = first_match(&self.bus, &self.stream, self.passed, &self.filters).await?;
            self.passed = match next {
                Some(sequence) => sequence - 1,
                None => self.end,
            };
        }

        if self.passed >= self.end {
            self.behind_since = None;
            self.moves = 0;
        } else if self.is_drained {
            let behind_since = *self.behind_since.get_or_insert_with(Instant::now);
            if behind_since.elapsed() >= CATCH_UP_TIMEOUT {
                self.move_to_another_copy().await?;
            }
        }
        Ok(())
    }

    async fn move_to_another_copy(&mut self) -> BusResult<()> {
        if self.moves == MAX_MOVES {
            let sequence = self.passed + 1;
            return Err(unavailable(format!(
                "the stream's leader has message {sequence}, and no node delivers it"
            )));
        }
        self.check_epoch().await?;
        self.moves += 1;
        self.open_copy().await
    }

    /// After a restart or an election, the same sequences may hold other messages.
    async fn check_epoch(&mut self) -> BusResult<()> {
        if self.bus.state(&self.stream).await?.epoch != self.epoch {
            return Err(unavailable("the stream's leader changed while it was read"));
        }
        Ok(())
    }

    async fn open_copy(&mut self) -> BusResult<()> {
        self.copy = self
            .bus
            .read_any_copy(&self.stream, self.passed, &self.filters)
            .await?;
        self.is_drained = self.copy.is_at_end();
        self.behind_since = None;
        Ok(())
    }

    /// If a malformed message is why the copy failed, returns that message with those around it,
    /// and reads on after them. Otherwise the failure stands.
    async fn recover_from(&mut self, failure: Error) -> BusResult<Vec<StoredMessage>> {
        if !self.bus.is_connected() {
            return Err(failure);
        }
        self.check_epoch().await?;

        let batch = crawl(
            &self.bus,
            &self.stream,
            self.passed,
            &self.filters,
            IN_FLIGHT,
        )
        .await?;
        let has_malformed = batch.iter().any(|stored| stored.is_malformed);
        match batch.last() {
            Some(last) if has_malformed => self.passed = last.sequence,
            _ => return Err(failure),
        }

        self.open_copy().await?;
        self.compare_with_leader().await?;
        Ok(batch)
    }
}

#[async_trait]
impl<B: Bus + 'static> Feed for Reader<B> {
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>> {
        let batch = match self.copy.next(ask_for_more).await {
            Ok(batch) => batch,
            Err(failure) => return self.recover_from(failure).await,
        };

        match batch.last() {
            Some(last) => {
                self.passed = self.passed.max(last.sequence);
                self.is_drained = self.copy.is_at_end();
                self.moves = 0;
            }
            // The rest may have expired, or the copy may be slow or behind. The leader knows which.
            None if ask_for_more => {
                self.end = self.bus.state(&self.stream).await?.last;
                self.is_drained = true;
            }
            None => return Ok(batch),
        }

        self.compare_with_leader().await?;
        Ok(batch)
    }

    fn is_at_end(&self) -> bool {
        self.is_drained && self.passed >= self.end
    }
}
