//! The duties of the replica that holds the lease.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use crate::shared::Shared;
use crate::tasks::{audit, overtake, relay, scheduler, views};

/// Runs the leader's tasks for one term. The election drops this future when the lease is lost.
pub(crate) async fn lead(shared: Arc<Shared>) {
    tracing::debug!(
        service = %shared.service.name,
        replica = %shared.membership.replica,
        "leading"
    );
    // The relay is what verifies the store, so it cannot wait for that as the other duties do.
    tokio::select! { biased;
        () = relay::run(&shared) => {}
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
