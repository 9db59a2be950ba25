//! Single records that turns write for the whole service.

use pavane_protocol::{Name, Timestamp};
use serde::{Deserialize, Serialize};

use super::RecordKey;

/// The stored watermark: events from before this time may have been handled and forgotten.
pub(crate) fn watermark_key() -> RecordKey<Timestamp> {
    RecordKey::meta("forgotten")
}

/// The replays that operators have asked for, and that the auditor has yet to carry out.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ReplayRequests(pub Vec<ReplayRequest>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplayRequest {
    pub handler: Name,
    /// The first stream sequence.
    pub from: u64,
    /// Only the events of the saga with this id.
    pub saga: Option<String>,
}

impl ReplayRequests {
    pub fn key() -> RecordKey<Self> {
        RecordKey::meta("replays")
    }
}
