//! What the replicas of one service tell each other.
//!
//! Notes travel over core NATS and may be lost, so each only hastens what a poll would find.

use std::sync::Arc;

use pavane_protocol::{Name, Timestamp, Version};
use serde::{Deserialize, Serialize};

use super::watchers::Decided;
use crate::bus::Bus;
use crate::record;
use crate::record::key::Key;

/// Replicas of two releases exchange these, and ignore a variant that they lack. So a variant is
/// never changed or removed, and a new one goes at the end.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// To the leader: there is an outbox row to publish, and perhaps a record that is due.
    Committed { due: Option<Timestamp> },
    /// From the leader: these outbox rows are in the journal, and with them these verdicts.
    Journalled {
        rows: Vec<Version>,
        verdicts: Vec<(Key, Decided)>,
    },
    /// A replica has joined or left, or the store has been verified or put in doubt.
    RosterChanged,
    /// A replica has just renewed its place in the roster of its store.
    Renewed {
        replica: Name,
        running_since: Timestamp,
    },
    /// A replica has work on which it makes no progress.
    Stalled { replica: Name, problem: String },
}

/// Sends notes to the service's other replicas.
#[derive(Clone)]
pub(crate) struct Peers(Arc<dyn Bus>);

impl Peers {
    pub fn new(bus: Arc<dyn Bus>) -> Self {
        Self(bus)
    }

    pub async fn broadcast(&self, note: &Note) {
        self.0.broadcast(record::encode(note)).await;
    }
}
