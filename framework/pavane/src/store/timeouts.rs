//! How long the store waits for things, and lets a turn wait.

use std::time::Duration;

/// How long a transaction may stand idle on PostgreSQL, and how long a handler may hold the only
/// writer on SQLite. It is less than the time that a lease or a claim has left when it is renewed,
/// so a stalled turn cannot make one expire.
pub(crate) const STALLED_TURN_TIMEOUT: Duration = Duration::from_secs(4);

/// How long a turn waits for a lock, where transactions overlap. The limit lets the turn go on with
/// other inputs when a caller's open transaction holds a record.
#[cfg(any(feature = "postgres", feature = "testing"))]
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_millis(1500);

/// How long a turn waits for a lock after [`Tx::shorten_lock_timeout`](super::Tx).
#[cfg(any(feature = "postgres", feature = "testing"))]
pub(crate) const SHORT_LOCK_TIMEOUT: Duration = Duration::from_millis(2);

/// A connection that has not answered for this long is dropped. It is well above the longest wait
/// for a lock, so such a wait is never taken for a silent connection.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// How long one SQL handler may hold up the other handlers in its turn.
pub(crate) const SHARED_TURN_LIMIT: Duration = Duration::from_millis(500);
