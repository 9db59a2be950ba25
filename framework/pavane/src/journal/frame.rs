//! The journal's format: entries, split into frames that each fit a message.

use std::collections::VecDeque;

use bytes::Bytes;
use pavane_protocol::Version;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::bus::{Feed, Start, Stream};
use crate::shared::Shared;
use crate::store::{LogRow, Mark};
use crate::{Error, record};

const FORMAT: u8 = 1;
/// Room for a frame's own fields and its message's header.
const OVERHEAD_BYTES: usize = 256;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// Log rows in dependency order, and the marks of earlier ones. A row may come more than once.
    Rows {
        sent: Vec<Mark>,
        rows: Vec<LogRow>,
    },
    /// With the journal off: only enough to tell that a store is behind.
    Ids(Vec<Version>),
    Begin,
    /// Packed records of the snapshot that has begun.
    Records(Bytes),
    End {
        is_whole: bool,
        has_sql: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Frame {
    pub store: Uuid,
    pub count: u64,
    is_first: bool,
    is_last: bool,
    part: Bytes,
}

pub(crate) fn split(store: Uuid, after: u64, entry: &Entry, max_payload: usize) -> Vec<Bytes> {
    let (whole, size) = (record::encode(entry), max_payload.saturating_sub(OVERHEAD_BYTES).max(1));
    let frames = (0..whole.len()).step_by(size).zip(after + 1..).map(|(from, count)| {
        let to = whole.len().min(from + size);
        let frame =
            Frame { store, count, is_first: from == 0, is_last: to == whole.len(), part: whole.slice(from..to) };
        record::encode(&(FORMAT, frame))
    });
    frames.collect()
}

impl Frame {
    /// `None` if it is damaged, which is a loss like any other.
    pub fn read(body: &[u8]) -> Result<Option<Self>, Error> {
        match body.split_first() {
            Some((&FORMAT, frame)) => Ok(record::decode("a frame", frame).ok()),
            Some((&format @ ..32, _)) if format > FORMAT => Err(Error::Config(format!(
                "the journal has format {format}, and this release of Pavane knows up to {FORMAT}: upgrade it"
            ))),
            _ => Ok(None),
        }
    }
}

pub(crate) enum Item {
    /// With the stream sequence of its last frame.
    Entry(u64, Entry),
    /// Frames are missing here.
    Gap,
}

/// Puts frames back together.
#[derive(Default)]
pub(crate) struct Assembler {
    /// The count of the last frame, unless any may come next.
    count: Option<u64>,
    parts: Option<Vec<u8>>,
}

impl Assembler {
    pub fn take(&mut self, sequence: u64, frame: Frame, items: &mut VecDeque<Item>) {
        match self.count {
            Some(count) if frame.count <= count => return,
            Some(count) if frame.count > count.saturating_add(1) => {
                self.parts = None;
                items.push_back(Item::Gap);
            }
            _ => {}
        }
        self.count = Some(frame.count);
        // An entry whose writer died midway is simply never finished. Its rows come again.
        if frame.is_first {
            self.parts = Some(Vec::new());
        }
        self.parts.iter_mut().for_each(|parts| parts.extend_from_slice(&frame.part));
        if let Some(parts) = self.parts.take_if(|_| frame.is_last) {
            items.push_back(record::decode("an entry", &parts).map_or(Item::Gap, |entry| Item::Entry(sequence, entry)));
        }
    }
}

/// Reads a stretch of the journal.
pub(crate) struct Reader {
    feed: Box<dyn Feed>,
    assembler: Assembler,
    items: VecDeque<Item>,
    pub at: u64,
    last: u64,
}

impl Reader {
    /// `after` is the count that the first frame must follow.
    pub async fn open(shared: &Shared, from: u64, after: Option<u64>, last: u64) -> Result<Self, Error> {
        let feed = shared.bus.read(&Stream::Journal, Start::Sequence(from), &[]).await?;
        Ok(Self {
            feed,
            assembler: Assembler { count: after, parts: None },
            items: VecDeque::new(),
            at: from.saturating_sub(1),
            last,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Item>, Error> {
        while self.items.is_empty() && self.at < self.last && !self.feed.is_at_end() {
            for stored in self.feed.next(true).await? {
                self.at = stored.sequence;
                if let Some(frame) = Frame::read(&stored.message().body)?.filter(|_| self.at <= self.last) {
                    self.assembler.take(self.at, frame, &mut self.items);
                }
            }
        }
        if self.items.is_empty() && self.at < self.last {
            return Err(Error::Broker("the journal shrank while it was read".into()));
        }
        Ok(self.items.pop_front())
    }
}
