//! The parts of one running replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use pavane_protocol::Name;
use tokio::sync::Notify;

use crate::bus::Bus;
use crate::definition::ServiceDefinition;
use crate::handles::admission::Admission;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::handles::handover::Handover;
use crate::handles::history::History;
use crate::handles::joined::Joined;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::outbox::Outbox;
use crate::handles::peers::Peers;
use crate::handles::timers::Timers;
use crate::handles::turns::Turns;
use crate::metrics::Metrics;
use crate::random::Random;
use crate::store::{Isolation, StoreError, StoreResult};
use crate::tasks::calls;
use crate::tasks::election::{Heartbeat, Rivals};
use crate::tasks::journal::SentMarks;
use crate::tasks::overtake::Expired;
use crate::tasks::publisher::Publisher;
use crate::turn::AfterCommit;
use crate::turn::gate::Gate;
use crate::turn::pace::Pace;
use crate::turn::replay_lock::ReplayLock;

pub(crate) struct Shared {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub peers: Peers,
    pub metrics: Arc<Metrics>,
    pub random: Arc<Random>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub database: Arc<Database>,
    pub history: Arc<History>,
    pub durability: Arc<Durability>,
    pub turns: Arc<Turns>,
    pub outbox: Arc<Outbox>,
    pub handover: Arc<Handover>,
    pub timers: Arc<Timers>,
    /// Wakes the auditor.
    pub audit_wanted: Arc<Notify>,
    /// Tells all who wait that a view has moved on.
    pub view_advanced: Arc<Notify>,

    pub admission: Admission,
    pub joined: Joined,
    pub expired: Expired,
    pub isolation: Isolation,
    pub pace: Pace,
    pub replay_lock: ReplayLock,
    pub gates: BTreeMap<Name, Gate>,

    pub heartbeat: Arc<Heartbeat>,
    pub rivals: Arc<Rivals>,
    pub publisher: Arc<Publisher>,
    pub sent_marks: Arc<SentMarks>,
}

impl Shared {
    /// Does what a committed turn calls for.
    pub async fn follow_up(self: &Arc<Self>, after_commit: AfterCommit) {
        let written = after_commit.written;
        let row = written.row.as_ref().map(|row| row.log.id);
        if let Some(row) = row {
            self.database.store.rewind_detector().note_committed(row);
        }
        if row.is_some() || written.earliest_due.is_some() {
            self.outbox
                .announce_commit(written.row, written.earliest_due)
                .await;
        }
        calls::launch(self, after_commit.launches, row);
        for (handler, key, urgency, bytes) in after_commit.queued {
            self.gates[&handler].queue(key, urgency, bytes);
        }
        self.expired.add(after_commit.expired);
        self.metrics.record(after_commit.measures);
    }

    /// Runs a user's statements, which may take long, unless the store's connections go silent meanwhile.
    pub async fn unless_silenced<T>(&self, statements: impl Future<Output = T>) -> StoreResult<T> {
        tokio::select! { biased;
            result = statements => Ok(result),
            () = self.database.store.until_silence() => Err(StoreError::Unavailable("its connections have gone silent".into())),
        }
    }
}
