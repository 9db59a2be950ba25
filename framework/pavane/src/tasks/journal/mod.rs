//! The journal: a stream in NATS that holds a copy of a service's commits, from which a store that
//! is lost or outdated is rebuilt.
//!
//! ```text
//!         1. commit          2. append           3. publish
//!   turn ----------> outbox ----------> journal ------------> event stream
//!                     ^  ^                 |                       |
//!                     |  '--- catch up ----'                       |
//!                     '--- 4. save the sent marks and the position-'
//! ```
//!
//! The leader's relay takes steps 2 to 4. The *position* says how much of the journal the store is
//! known to hold, and is part of the store's [`Identity`].
//!
//! # After a crash
//!
//! - **After step 1** the row is unsent, so the next leader relays it. If the store loses the
//!   commit as well, nothing else has relied on it: none of its events was published, and the event
//!   that caused it was not acknowledged, so that comes again.
//! - **After step 2** the row is appended again, and a catch-up skips the repeat. From here on, a
//!   store that loses the commit gets it back from the journal, and then publishes its events.
//! - **After step 3** the events are published again, and dropped as duplicates.
//! - **After step 4** nothing is left to do. A store that goes back to before the commit has an
//!   older position too, and so finds that it is behind.
//!
//! With the journal switched off, only the ids of rows are appended. A loss is then noticed, but
//! cannot be made good.
//!
//! # Opening the journal
//!
//! Each append names the stream sequence that it expects to follow. So the writer learns at once if
//! the journal has lost something, or if another store has written to it. It then opens the journal
//! again, as it does at the start of each term and whenever the store may have lost commits:
//!
//! 1. `compare` decides whether the store is intact, may be behind, or is a stranger.
//! 2. `dry_run` reads what lies past the position, to learn what catching up would take.
//! 3. `catch_up` applies that, once a person has agreed if anything is at stake. The position is
//!    saved only afterwards, so a catch-up that is cut short by a crash is simply done again.
//!
//! `recovery` takes these steps in order. A `snapshot` of all records is written now and then, so
//! that older rows can be dropped. One that is cut short has no end, and is ignored.

mod batch;
mod catch_up;
mod compare;
mod dry_run;
mod explain;
pub(crate) mod frame;
mod identity;
pub(crate) mod location;
mod marks;
mod open;
mod progress;
mod reader;
mod recovery;
mod republish;
mod snapshot;
#[cfg(test)]
mod stored_bytes;
mod writer;

pub(crate) use self::identity::Identity;
pub(crate) use self::marks::SentMarks;
pub(crate) use self::open::JournalOpener;
pub(crate) use self::recovery::Recovery;
pub(crate) use self::writer::Journal;

/// Reads bytes as each thing that a journal holds. Whatever they are, it must not panic or allocate
/// without bound.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub fn read_journal_bytes(bytes: &[u8]) {
    use crate::record::{self, Row, SagaRecord, Work};

    if let Ok(Some(frame)) = frame::Frame::read(bytes) {
        let _ = reader::Assembler::default().add(1, frame);
    }
    let _ = record::unpack::<Row>("", bytes);
    let _ = record::decode::<Row>("", bytes);
    let _ = record::decode::<Work>("", bytes);
    let _ = record::decode::<SagaRecord>("", bytes);
}
