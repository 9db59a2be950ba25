//! Elects one of a service's replicas as its leader.
//!
//! The replicas that share a store are listed in one record, the [`Roster`], which also names the
//! leader. Each replica renews its entry with a [`Heartbeat`], and the leader's entry is its lease.
//! All of these times come from the store's clock.
//!
//! The lease only saves duplicate work: two leaders at once would do no harm. A leader that cannot
//! publish asks for relief, and keeps its other duties until a replica that can publish takes over.

pub(crate) mod clock;
mod heartbeat;
mod rivals;
mod roster;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, sleep_until, timeout};

pub(crate) use self::heartbeat::Heartbeat;
pub(crate) use self::rivals::{RivalCheck, Rivals};
pub(crate) use self::roster::{Intent, Roster};
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;

/// A quarter of a lease, so that a few heartbeats can fail before the lease is lost.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(1500);
/// The least time between two heartbeats while the store is not verified.
const UNVERIFIED_PAUSE: Duration = Duration::from_millis(50);

/// The task that sends heartbeats, and begins and ends this replica's terms as the leader.
pub(crate) struct Election {
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub database: Arc<Database>,
    pub heartbeat: Arc<Heartbeat>,
}

/// One period of leadership. Dropping it stops the leader's duties.
struct Term(oneshot::Sender<()>);

impl Term {
    /// Whether the duties have stopped by themselves, as they do when the lease runs out.
    fn has_ended(&self) -> bool {
        self.0.is_closed()
    }
}

impl Election {
    /// Runs until the replica has drained. It calls `lead` each time that this replica wins the
    /// lease, and drops the future when the lease is lost.
    pub async fn run<F>(self, lead: impl Fn() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let supervisor = self.lifecycle.supervisor("lease");
        let mut term: Option<Term> = None;
        loop {
            if !self.membership.is_leader() {
                term = None;
            } else if term.as_ref().is_none_or(Term::has_ended) {
                term = Some(self.begin_term(Box::pin(lead())));
            }

            self.until_heartbeat_is_due().await;
            if self.lifecycle.is_drained() {
                return;
            }
            match self.heartbeat.send(Intent::Renew).await {
                Ok(()) => supervisor.note_progress(),
                Err(error) => supervisor.note_failure_or_stop(&error.into()),
            }
        }
    }

    /// The duties get a task of their own, so that they stop when the lease runs out even if this
    /// task is stuck in a heartbeat.
    fn begin_term(&self, duties: impl Future<Output = ()> + Send + 'static) -> Term {
        let (sender, dropped) = oneshot::channel();
        let membership = self.membership.clone();
        self.lifecycle.spawn(async move {
            tokio::select! { biased;
                _ = dropped => {}
                () = until_lease_runs_out(&membership) => {}
                () = duties => {}
            }
        });
        Term(sender)
    }

    async fn until_heartbeat_is_due(&self) {
        // Each read that finds the store unverified asks for a heartbeat. Without a pause those
        // would keep the roster locked, and the leader needs the roster to verify the store.
        if !self.database.verification.is_verified() {
            sleep(UNVERIFIED_PAUSE).await;
        }
        let requested = self.membership.until_heartbeat_is_requested();
        let _ = timeout(HEARTBEAT_INTERVAL, requested).await;
    }
}

async fn until_lease_runs_out(membership: &Membership) {
    while let Some(end) = membership.lease_end() {
        sleep_until(end).await;
    }
}
