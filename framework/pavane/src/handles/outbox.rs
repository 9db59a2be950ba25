//! Tells the leader's relay and scheduler what has been committed, on whichever replica they run.

use std::sync::Arc;

use pavane_protocol::Timestamp;

use super::handover::Handover;
use super::membership::Membership;
use super::peers::{Note, Peers};
use super::timers::Timers;
use crate::record::Logged;

pub(crate) struct Outbox {
    membership: Arc<Membership>,
    peers: Peers,
    handover: Arc<Handover>,
    timers: Arc<Timers>,
}

impl Outbox {
    pub fn new(
        membership: Arc<Membership>,
        peers: Peers,
        handover: Arc<Handover>,
        timers: Arc<Timers>,
    ) -> Self {
        Self {
            membership,
            peers,
            handover,
            timers,
        }
    }

    /// Announces a commit of this replica. Without its `row`, the relay has to read the store.
    pub async fn announce_commit(&self, row: Option<Logged>, earliest_due: Option<Timestamp>) {
        if self.membership.is_leader() {
            self.wake_local_tasks(row, earliest_due);
        } else {
            let note = Note::Committed { due: earliest_due };
            self.peers.broadcast(&note).await;
        }
    }

    /// Tells this replica's own relay and scheduler of a commit.
    pub fn wake_local_tasks(&self, row: Option<Logged>, earliest_due: Option<Timestamp>) {
        if let Some(due) = earliest_due {
            self.timers.note_due(due);
        }
        match row {
            Some(row) => self.handover.add(row),
            None => self.handover.request_store_read(),
        }
    }
}
