//! The duties of the replica that holds the lease.

use std::sync::Arc;

use futures_util::future::join_all;
use pavane_protocol::Name;
use tokio_util::sync::CancellationToken;

use super::Replica;
use crate::foreign::Foreign;
use crate::handles::relay_health::RelayHealth;
use crate::tasks::audit::foreign::{ForeignAuditor, ForeignRereader};
use crate::tasks::audit::{
    Auditor, DamageReporter, LossFinder, Notices, Observer, Pruner, Repairer, Replayer, Rewinder,
    SkippedEvents,
};
use crate::tasks::journal::{JournalOpener, Recovery};
use crate::tasks::overtake::Overtaker;
use crate::tasks::relay::{Announcer, Forwarder, Relay};
use crate::tasks::scheduler::Scheduler;
use crate::tasks::views::ViewKeeper;

/// Runs the leader's tasks for one term. The election drops this future when the lease is lost.
pub(crate) async fn lead(replica: Arc<Replica>) {
    tracing::debug!(
        service = %replica.service.name,
        replica = %replica.membership.replica,
        "leading"
    );
    // The relay is what verifies the store, so it cannot wait for that as the other duties do.
    tokio::select! { biased;
        () = relay(&replica).run() => {}
        () = run_while_verified(&replica) => {}
    }
}

/// Stops the duties whenever the store may have lost commits, and starts them afresh once it has
/// been compared with its journal. `handles::verification` explains that.
async fn run_while_verified(replica: &Arc<Replica>) {
    let verification = &replica.database.verification;
    loop {
        replica.lifecycle.until_started().await;
        verification.until_verified().await;
        tokio::select! { biased;
            () = verification.until_in_doubt() => {}
            () = run_duties(replica) => return,
        }
    }
}

async fn run_duties(replica: &Arc<Replica>) {
    let subscriptions = replica.service.foreign.iter();
    let foreign_auditors = subscriptions.map(|foreign| foreign_auditor(replica, foreign).run());
    let foreign_auditors = join_all(foreign_auditors);

    let views_may_start = CancellationToken::new();
    let all_views = async {
        // The auditor may have to rewind the views before they go on.
        views_may_start.cancelled().await;
        let names = replica.service.registry.views.keys();
        join_all(names.map(|name| view_keeper(replica, name).run())).await
    };
    tokio::join!(
        biased;
        scheduler(replica).run(),
        auditor(replica).run(views_may_start.clone()),
        foreign_auditors,
        all_views,
        overtaker(replica).run(),
    );
}

fn relay(replica: &Replica) -> Relay {
    let forwarder = Forwarder {
        database: replica.database.clone(),
        handover: replica.handover.clone(),
        marks: replica.sent_marks.clone(),
        publisher: replica.publisher.clone(),
        announcer: Announcer {
            membership: replica.membership.clone(),
            durability: replica.durability.clone(),
            peers: replica.peers.clone(),
        },
    };
    Relay {
        is_passive: replica.service.is_passive,
        bus: replica.bus.clone(),
        database: replica.database.clone(),
        heartbeat: replica.heartbeat.clone(),
        marks: replica.sent_marks.clone(),
        opener: journal_opener(replica),
        forwarder,
        supervisor: RelayHealth::new(replica.lifecycle.clone()).relay_supervisor(),
    }
}

fn journal_opener(replica: &Replica) -> JournalOpener {
    let recovery = Recovery {
        service: replica.service.clone(),
        bus: replica.bus.clone(),
        database: replica.database.clone(),
        lifecycle: replica.lifecycle.clone(),
        random: replica.random.clone(),
        heartbeat: replica.heartbeat.clone(),
        publisher: replica.publisher.clone(),
    };
    JournalOpener {
        service: replica.service.clone(),
        bus: replica.bus.clone(),
        database: replica.database.clone(),
        membership: replica.membership.clone(),
        marks: replica.sent_marks.clone(),
        recovery,
    }
}

fn scheduler(replica: &Replica) -> Scheduler {
    Scheduler {
        store: replica.database.store.clone(),
        turns: replica.turns.clone(),
        timers: replica.timers.clone(),
        lifecycle: replica.lifecycle.clone(),
    }
}

fn auditor(replica: &Replica) -> Auditor {
    let outbox_retention = replica.service.config.outbox_retention;
    Auditor {
        is_passive: replica.service.is_passive,
        outbox_retention,
        database: replica.database.clone(),
        random: replica.random.clone(),
        wanted: replica.audit_wanted.clone(),
        supervisor: replica.lifecycle.supervisor("auditor"),
        observer: Observer {
            service: replica.service.clone(),
            bus: replica.bus.clone(),
            store: replica.database.store.clone(),
            subscriptions: replica.subscriptions.clone(),
        },
        rewinder: Rewinder {
            service: replica.service.clone(),
            bus: replica.bus.clone(),
            notices: notices(replica),
        },
        loss_finder: LossFinder {
            service: replica.service.clone(),
            bus: replica.bus.clone(),
            durability: replica.durability.clone(),
            sent_marks: replica.sent_marks.clone(),
        },
        repairer: repairer(replica),
        skipped: skipped_events(replica),
        pruner: Pruner {
            store: replica.database.store.clone(),
            outbox_retention,
        },
        replayer: Replayer {
            bus: replica.bus.clone(),
            database: replica.database.clone(),
            turns: replica.turns.clone(),
        },
    }
}

fn repairer(replica: &Replica) -> Repairer {
    Repairer {
        service: replica.service.clone(),
        bus: replica.bus.clone(),
        database: replica.database.clone(),
        publisher: replica.publisher.clone(),
        metrics: replica.metrics.clone(),
        notices: notices(replica),
    }
}

fn skipped_events(replica: &Replica) -> SkippedEvents {
    let damage = DamageReporter {
        service: replica.service.clone(),
        bus: replica.bus.clone(),
        database: replica.database.clone(),
        handover: replica.handover.clone(),
        durability: replica.durability.clone(),
        random: replica.random.clone(),
        notices: notices(replica),
    };
    SkippedEvents {
        service: replica.service.clone(),
        bus: replica.bus.clone(),
        history: replica.history.clone(),
        membership: replica.membership.clone(),
        turns: replica.turns.clone(),
        notices: notices(replica),
        damage,
    }
}

fn foreign_auditor(replica: &Replica, foreign: &Foreign) -> ForeignAuditor {
    let rereader = ForeignRereader {
        foreign: foreign.clone(),
        bus: replica.bus.clone(),
        store: replica.database.store.clone(),
        subscriptions: replica.subscriptions.clone(),
        membership: replica.membership.clone(),
        turns: replica.turns.clone(),
    };
    let name = format!("auditor of `{}`", foreign.name());
    ForeignAuditor {
        stream: replica.foreign_stream(foreign),
        rereader,
        membership: replica.membership.clone(),
        notices: notices(replica),
        supervisor: replica.lifecycle.supervisor(name),
    }
}

fn notices(replica: &Replica) -> Notices {
    Notices {
        service: replica.service.clone(),
        turns: replica.turns.clone(),
    }
}

fn overtaker(replica: &Replica) -> Overtaker {
    Overtaker {
        subscription: replica.subscriptions.events(),
        expired_events: replica.expired_events.clone(),
        bus: replica.bus.clone(),
        lifecycle: replica.lifecycle.clone(),
        membership: replica.membership.clone(),
        turns: replica.turns.clone(),
    }
}

fn view_keeper(replica: &Replica, name: &Name) -> ViewKeeper {
    ViewKeeper {
        name: name.clone(),
        service: replica.service.clone(),
        bus: replica.bus.clone(),
        database: replica.database.clone(),
        history: replica.history.clone(),
        turns: replica.turns.clone(),
        factory: replica.factory.clone(),
        dispatcher: replica.dispatcher.clone(),
        random: replica.random.clone(),
        view_advanced: replica.view_advanced.clone(),
        supervisor: replica.lifecycle.supervisor(format!("view `{name}`")),
    }
}
