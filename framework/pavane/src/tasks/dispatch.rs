//! Does what a turn calls for, once it is committed.

use std::sync::Arc;

use super::calls::Calls;
use super::overtake::ExpiredEvents;
use crate::handles::outbox::Outbox;
use crate::metrics::Metrics;
use crate::store::Store;
use crate::turn::AfterCommit;
use crate::turn::gate::Gates;

pub(crate) struct Dispatcher {
    pub store: Arc<dyn Store>,
    pub outbox: Arc<Outbox>,
    pub calls: Arc<Calls>,
    pub gates: Arc<Gates>,
    pub expired_events: Arc<ExpiredEvents>,
    pub metrics: Arc<Metrics>,
}

impl Dispatcher {
    /// It leaves the replies to whoever has the senders.
    pub async fn dispatch(&self, after_commit: AfterCommit) {
        let written = after_commit.written;
        let row = written.row_id();
        if let Some(row) = row {
            self.store.rewind_detector().note_committed(row);
        }
        if row.is_some() || written.earliest_due.is_some() {
            self.outbox
                .announce_commit(written.row, written.earliest_due)
                .await;
        }

        self.calls.start_all(after_commit.claimed, row);
        for job in after_commit.queued {
            self.gates.of(&job.handler).enqueue(job);
        }
        self.expired_events.add(after_commit.expired_events);
        self.metrics.record(after_commit.measures);
    }
}
