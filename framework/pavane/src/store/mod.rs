//! A service's database, as two tables of bytes.
//!
//! - `pavane_record` holds [`Record`]s: a key, a version, a value, and perhaps a time at which the
//!   record is due.
//! - `pavane_log` is the outbox. It holds one [`OutboxRow`] for each turn, which gets a
//!   [`SentMark`] once the row's events are published.
//!
//! A [`Store`] hands out [`Session`]s, and a session begins a [`Tx`]. The back ends are [`sqlite`]
//! and `postgres`, and `testing` has one in memory. None of them knows what the bytes mean, and
//! `suite.rs` runs the same tests on all of them.

mod cached_session;
mod clock;
mod connection;
mod data;
mod error;
mod error_text;
mod key;
#[cfg(feature = "postgres")]
pub mod postgres;
mod rewind;
mod sql;
mod sql_error;
pub mod sqlite;
#[cfg(all(test, feature = "postgres", feature = "testing"))]
pub(crate) mod suite;
mod timeouts;
mod traits;
mod watchdog;

pub(crate) use self::cached_session::{Borrowed, CachedSession};
pub(crate) use self::clock::{Clock, ClockOffset, FAR_AHEAD};
pub use self::connection::{Database, Sql};
pub(crate) use self::data::{
    Changes, DueRecord, Loaded, Location, MarkedRow, OutboxRow, Record, Schedule, SentMark,
};
pub(crate) use self::error::{StoreError, StoreResult};
pub(crate) use self::error_text::with_causes;
pub use self::key::Key;
pub(crate) use self::rewind::{OutboxObservation, RewindDetector, WENT_BACK};
pub(crate) use self::sql_error::{SqlErrorClass, is_conflict};
pub(crate) use self::timeouts::{ANSWER_TIMEOUT, SHARED_TURN_LIMIT, STALLED_TURN_TIMEOUT};
#[cfg(any(feature = "postgres", feature = "testing"))]
pub(crate) use self::timeouts::{LOCK_TIMEOUT, SHORT_LOCK_TIMEOUT};
pub(crate) use self::traits::{
    Direction, IfLocked, Isolation, READ_BYTES, SavepointEnd, SavepointOutcome, Session, Store, Tx,
    WaitLimit,
};
