//! The journal's format: entries, split into frames that each fit one message.

use bytes::Bytes;
use pavane_protocol::Version;
use pavane_protocol::stored::{self, DecodeError, FieldReader, FieldWriter, Layout};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Identity;
use crate::record::format;
use crate::store::{OutboxRow, SentMark};
use crate::{Error, ErrorKind};

/// Room for a frame's own fields, its writer's ancestors and its message's header.
const OVERHEAD_BYTES: usize = 512;
/// The first byte of every frame. It never changes, since a reader of format 1 looks at it before
/// it reads on.
const LAYOUT: u8 = 1;

/// One thing that the journal records. Its layout is frozen.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// Outbox rows in dependency order, and the sent marks of earlier rows. A row may come more
    /// than once.
    Rows {
        sent: Vec<SentMark>,
        rows: Vec<OutboxRow>,
    },
    /// Stands in for `Rows` while the journal is switched off. It is only enough to tell that a
    /// store is behind.
    Ids(Vec<Version>),
    /// A snapshot begins.
    Begin,
    /// Packed records of the snapshot that has begun.
    Records(Bytes),
    /// The snapshot is finished. The fields are those of its writer's [`Identity`].
    End { is_whole: bool, has_sql: bool },
}

/// One message of the journal. It holds an entry, or a part of one.
#[derive(Debug)]
pub(crate) struct Frame {
    layout: u8,
    /// The id of the store that wrote it.
    pub store: Uuid,
    /// One more than the count of the frame before it.
    pub count: u64,
    /// Whether it holds the first part of its entry.
    pub(super) is_first: bool,
    /// Whether it holds the last part of its entry.
    pub(super) is_last: bool,
    pub(super) part: Bytes,
    /// It is `None` in a frame of format 1.
    pub writer: Option<Writer>,
}

/// How the store that wrote a frame came to run the service. The fields are those of its
/// [`Identity`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Writer {
    pub ancestors: Vec<Uuid>,
    pub is_chosen: bool,
}

/// Encodes an entry as the frames that follow the writer's last one.
pub(super) fn split(writer: &Identity, entry: &Entry, max_payload: usize) -> Vec<Bytes> {
    let encoded = format::to_stored(entry);
    let part_size = max_payload.saturating_sub(OVERHEAD_BYTES).max(1);

    let mut frames = Vec::new();

    for start in (0..encoded.len()).step_by(part_size) {
        let end = encoded.len().min(start + part_size);
        let count = writer.count + 1 + frames.len() as u64;
        frames.push(format::to_stored(&Frame {
            layout: LAYOUT,
            store: writer.store,
            count,
            is_first: start == 0,
            is_last: end == encoded.len(),
            part: encoded.slice(start..end),
            writer: Some(Writer {
                ancestors: writer.ancestors.clone(),
                is_chosen: writer.is_chosen,
            }),
        }));
    }
    frames
}

/// Gives `None` if the bytes are damaged, which is a loss like any other.
pub(super) fn decode<T: Layout>(bytes: &[u8]) -> Result<Option<T>, Error> {
    match stored::decode(bytes) {
        Ok(value) => Ok(Some(value)),
        Err(DecodeError::Damaged(_)) => Ok(None),
        Err(newer @ DecodeError::Newer(_)) => {
            let message = format!("the journal {newer}: upgrade this service");
            Err(Error::new(ErrorKind::UnsuitableServer, message).with_source(newer))
        }
    }
}

impl Frame {
    /// Decodes a message's body. Gives `None` if it is damaged.
    pub fn read(body: &[u8]) -> Result<Option<Self>, Error> {
        let frame = decode::<Self>(body)?;
        Ok(frame.filter(|frame| frame.layout == LAYOUT))
    }

    /// Its writer's ancestors, as far as it names them, and then its writer.
    pub(super) fn lineage(&self) -> Vec<Uuid> {
        let mut lineage = match &self.writer {
            Some(writer) => writer.ancestors.clone(),
            None => Vec::new(),
        };
        lineage.push(self.store);
        lineage
    }
}

/// A frame's frozen layout.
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
