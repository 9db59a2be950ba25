//! The journal's format: entries, split into frames that each fit a message.

use std::collections::VecDeque;

use bytes::Bytes;
use pavane_protocol::Version;
use pavane_protocol::stored::{self, DecodeError, FieldReader, FieldWriter, Layout};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Identity;
use crate::ErrorKind;
use crate::bus::{Feed, Start, Stream};
use crate::shared::Shared;
use crate::store::{OutboxRow, SentMark};
use crate::{Error, record::format};

/// Room for a frame's own fields, its writer's ancestors and its message's header.
const OVERHEAD_BYTES: usize = 512;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// Log rows in dependency order, and the marks of earlier ones. A row may come more than once.
    Rows {
        sent: Vec<SentMark>,
        rows: Vec<OutboxRow>,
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

#[derive(Debug)]
pub(crate) struct Frame {
    /// Always 1, since a reader of format 1 looks at this byte before it reads on.
    layout: u8,
    pub store: Uuid,
    pub count: u64,
    is_first: bool,
    is_last: bool,
    part: Bytes,
    /// A frame of format 1 does not say.
    pub writer: Option<Writer>,
}

/// How the store that wrote a frame came by the service. The fields are those of its [`Identity`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Writer {
    pub ancestors: Vec<Uuid>,
    pub is_chosen: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Frame")]
pub(crate) struct Frame1 {
    layout: u8,
    store: Uuid,
    count: u64,
    is_first: bool,
    is_last: bool,
    part: Bytes,
    #[serde(skip)]
    writer: Option<Writer>,
}

pavane_protocol::bodies!(Frame1 => Frame);

const WRITER: u8 = 2;

impl Layout for Frame {
    type Body = Frame1;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(WRITER, self.writer.as_ref());
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.writer = fields.take(WRITER)?;
        Ok(())
    }
}

/// The frames that follow the writer's last one.
pub(crate) fn split(writer: &Identity, entry: &Entry, max_payload: usize) -> Vec<Bytes> {
    let whole = format::to_stored(entry);
    let size = max_payload.saturating_sub(OVERHEAD_BYTES).max(1);
    let mut frames = Vec::new();
    for (from, count) in (0..whole.len()).step_by(size).zip(writer.count + 1..) {
        let to = whole.len().min(from + size);
        frames.push(format::to_stored(&Frame {
            layout: 1,
            store: writer.store,
            count,
            is_first: from == 0,
            is_last: to == whole.len(),
            part: whole.slice(from..to),
            writer: Some(Writer {
                ancestors: writer.ancestors.clone(),
                is_chosen: writer.is_chosen,
            }),
        }));
    }
    frames
}

/// `None` if the bytes are damaged, which is a loss like any other.
fn read<T: Layout>(bytes: &[u8]) -> Result<Option<T>, Error> {
    match stored::decode(bytes) {
        Ok(value) => Ok(Some(value)),
        Err(DecodeError::Damaged(_)) => Ok(None),
        Err(newer @ DecodeError::Newer(_)) => Err(Error::new(
            ErrorKind::UnsuitableServer,
            format!("the journal {newer}: upgrade this service"),
        )),
    }
}

impl Frame {
    /// `None` if it is damaged.
    pub fn read(body: &[u8]) -> Result<Option<Self>, Error> {
        Ok(read::<Self>(body)?.filter(|frame| frame.layout == 1))
    }

    /// Its writer's ancestors, as far as it says, and then its writer.
    pub fn lineage(&self) -> Vec<Uuid> {
        let ancestors = self
            .writer
            .iter()
            .flat_map(|writer| writer.ancestors.iter().copied());
        ancestors.chain([self.store]).collect()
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
    pub fn take(
        &mut self,
        sequence: u64,
        frame: Frame,
        items: &mut VecDeque<Item>,
    ) -> Result<(), Error> {
        match self.count {
            Some(count) if frame.count <= count => return Ok(()),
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
        self.parts
            .iter_mut()
            .for_each(|parts| parts.extend_from_slice(&frame.part));
        if let Some(parts) = self.parts.take_if(|_| frame.is_last) {
            items.push_back(read(&parts)?.map_or(Item::Gap, |entry| Item::Entry(sequence, entry)));
        }
        Ok(())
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
    pub async fn open(
        shared: &Shared,
        from: u64,
        after: Option<u64>,
        last: u64,
    ) -> Result<Self, Error> {
        let feed = shared
            .bus
            .read(&Stream::Journal, Start::Sequence(from), &[])
            .await?;
        Ok(Self {
            feed,
            assembler: Assembler {
                count: after,
                parts: None,
            },
            items: VecDeque::new(),
            at: from.saturating_sub(1),
            last,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Item>, Error> {
        while self.items.is_empty() && self.at < self.last && !self.feed.is_at_end() {
            for stored in self.feed.next(true).await? {
                self.at = stored.sequence;
                if let Some(frame) =
                    Frame::read(&stored.message().body)?.filter(|_| self.at <= self.last)
                {
                    self.assembler.take(self.at, frame, &mut self.items)?;
                }
            }
        }
        if self.items.is_empty() && self.at < self.last {
            return Err(Error::new(
                ErrorKind::BrokerUnavailable,
                "the journal shrank while it was read",
            ));
        }
        Ok(self.items.pop_front())
    }
}
