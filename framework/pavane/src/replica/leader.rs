//! The duties of the replica that holds the lease.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use crate::handles::relay_health::RelayHealth;
use crate::shared::Shared;
use crate::tasks::journal::{JournalOpener, Recovery};
use crate::tasks::relay::{Announcer, Forwarder, Relay};
use crate::tasks::{audit, overtake, scheduler, views};

/// Runs the leader's tasks for one term. The election drops this future when the lease is lost.
pub(crate) async fn lead(shared: Arc<Shared>) {
    tracing::debug!(
        service = %shared.service.name,
        replica = %shared.membership.replica,
        "leading"
    );
    // The relay is what verifies the store, so it cannot wait for that as the other duties do.
    tokio::select! { biased;
        () = relay(&shared).run() => {}
        () = run_while_verified(&shared) => {}
    }
}

/// Stops the duties whenever the store is in doubt, and starts them afresh once it is verified.
async fn run_while_verified(shared: &Arc<Shared>) {
    let verification = &shared.database.verification;
    loop {
        shared.lifecycle.until_started().await;
        verification.until_verified().await;
        tokio::select! { biased;
            () = verification.until_in_doubt() => {}
            () = run_duties(shared) => return,
        }
    }
}

async fn run_duties(shared: &Arc<Shared>) {
    let (audited, first_audit) = oneshot::channel();
    let all_views = async {
        // The auditor may have to rewind the views before they go on.
        let _ = first_audit.await;
        let registered = shared.service.registry.views.iter();
        join_all(registered.map(|(name, view)| views::run(shared, name, view))).await
    };
    tokio::join!(
        biased;
        scheduler::run(shared),
        audit::run(shared, audited),
        all_views,
        overtake::run(shared),
    );
}

fn relay(shared: &Shared) -> Relay {
    let forwarder = Forwarder {
        database: shared.database.clone(),
        handover: shared.handover.clone(),
        marks: shared.sent_marks.clone(),
        publisher: shared.publisher.clone(),
        announcer: Announcer {
            membership: shared.membership.clone(),
            durability: shared.durability.clone(),
            peers: shared.peers.clone(),
        },
    };
    Relay {
        is_passive: shared.service.is_passive,
        bus: shared.bus.clone(),
        database: shared.database.clone(),
        heartbeat: shared.heartbeat.clone(),
        marks: shared.sent_marks.clone(),
        opener: journal_opener(shared),
        forwarder,
        supervisor: RelayHealth::new(shared.lifecycle.clone()).relay_supervisor(),
    }
}

fn journal_opener(shared: &Shared) -> JournalOpener {
    let recovery = Recovery {
        service: shared.service.clone(),
        bus: shared.bus.clone(),
        database: shared.database.clone(),
        lifecycle: shared.lifecycle.clone(),
        random: shared.random.clone(),
        heartbeat: shared.heartbeat.clone(),
        publisher: shared.publisher.clone(),
    };
    JournalOpener {
        service: shared.service.clone(),
        bus: shared.bus.clone(),
        database: shared.database.clone(),
        membership: shared.membership.clone(),
        marks: shared.sent_marks.clone(),
        recovery,
    }
}
