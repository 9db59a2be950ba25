//! Starts a replica's tasks, in the order in which they depend on each other.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::introduce::Introduction;
use super::{Replica, leader, set_up};
use crate::Error;
use crate::bus::Start;
use crate::foreign::Foreign;
use crate::handles::supervisor::RETRY;
use crate::handles::turns::Queues;
use crate::tasks::audit::foreign::ForeignStream;
use crate::tasks::backlog::BacklogCounter;
use crate::tasks::call_queue::CallQueue;
use crate::tasks::committer::Committer;
use crate::tasks::consumer::Consumer;
use crate::tasks::declare::{Declarer, Occasion, ServiceAge};
use crate::tasks::election::{Election, clock};
use crate::tasks::inquiry::Inquiries;
use crate::tasks::joined_commits::JoinedCommits;
use crate::tasks::monitor::{HealthReporter, Monitor, StandstillDetector};
use crate::tasks::peer_listener::PeerListener;

/// How long a start waits for a NATS server or a database that is not up yet.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Replicas that start together wait for each other for less than this, which is not worth a
/// warning.
const USUAL_WAIT: Duration = Duration::from_secs(4);

/// Tries again while a server is not up yet.
pub(crate) async fn retry_while_starting<T, F>(
    service: &str,
    mut attempt: impl FnMut() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let began = Instant::now();
    let mut has_warned = false;
    loop {
        let error = match attempt().await {
            Err(error) if error.is_transient() && began.elapsed() < START_TIMEOUT => error,
            result => return result,
        };
        if began.elapsed() >= USUAL_WAIT && !has_warned {
            has_warned = true;
            tracing::warn!(service, "waiting to start: {error}");
        }
        tokio::time::sleep(RETRY).await;
    }
}

impl Replica {
    /// Returns once the replica is ready. If this fails or is dropped, the replica is killed.
    pub async fn start(
        self: Arc<Self>,
        queues: Queues,
        set_up_sql: Vec<&'static str>,
    ) -> Result<(), Error> {
        let lifecycle = &self.lifecycle;
        let kill_on_drop = lifecycle.killed.clone().drop_guard();
        self.committer().spawn(queues);

        let starting = self.start_in_order(&set_up_sql);
        let Some(result) = lifecycle.stopping.run_until_cancelled(starting).await else {
            return Err(lifecycle.failure().unwrap_or(Error::Stopped));
        };
        result?;
        kill_on_drop.disarm();
        Ok(())
    }

    async fn start_in_order(self: &Arc<Self>, set_up_sql: &[&'static str]) -> Result<(), Error> {
        let name = &self.service.name;
        let store = &*self.database.store;
        retry_while_starting(name, || clock::check_at_start(name, &*self.bus, store)).await?;
        for sql in set_up_sql {
            retry_while_starting(name, || set_up::run(store, sql)).await?;
        }

        // Join the other replicas. One of them, or this one, then compares the store with its
        // journal.
        let peer_messages = self.bus.listen().await?;
        self.lifecycle
            .spawn(self.peer_listener().run(peer_messages));
        let introduction = self.introduction();
        retry_while_starting(name, || introduction.run()).await?;
        let replica = self.clone();
        self.lifecycle
            .spawn(self.election().run(move || leader::lead(replica.clone())));
        self.database.verification.until_verified().await;

        if !self.service.is_passive {
            self.subscribe().await?;
            self.spawn_handling_tasks();
        }
        self.lifecycle.set_started();

        self.spawn_monitors();
        self.lifecycle.spawn(self.clone().shut_down_when_asked());
        tracing::info!(service = %name, replica = %self.membership.replica, "ready");
        Ok(())
    }

    /// Records the handlers in the store, and makes sure that the durable consumers exist.
    async fn subscribe(self: &Arc<Self>) -> Result<(), Error> {
        let name = &self.service.name;
        let declarer = self.declarer();
        let age = retry_while_starting(name, || declarer.declare(Occasion::Start)).await?;
        for foreign in &self.service.foreign {
            let stream = self.foreign_stream(foreign);
            retry_while_starting(name, || stream.prepare()).await?;
        }

        let mut subscription = self.subscriptions.events();
        if age == ServiceAge::New {
            subscription.start = Start::Sequence(1);
        }
        retry_while_starting(name, || self.bus.subscribe(&subscription)).await?;
        Ok(())
    }

    fn spawn_handling_tasks(&self) {
        let lifecycle = &self.lifecycle;
        lifecycle.spawn_work(self.consumer(None).run());
        for foreign in &self.service.foreign {
            lifecycle.spawn_work(self.consumer(Some(foreign.clone())).run());
        }
        for handler in self.gates.handlers() {
            let queue = CallQueue {
                handler: handler.clone(),
                gates: self.gates.clone(),
                lifecycle: lifecycle.clone(),
                turns: self.turns.clone(),
            };
            lifecycle.spawn(queue.run());
        }
        lifecycle.spawn(self.declarer().refresh_for_ever());

        let backlog = BacklogCounter {
            database: self.database.clone(),
            admission: self.admission.clone(),
            max_outbox: self.service.config.max_outbox,
            max_open_sagas: self.service.config.max_open_sagas,
        };
        lifecycle.spawn(backlog.run());

        let joined_commits = JoinedCommits {
            store: self.database.store.clone(),
            joined: self.joined.clone(),
            outbox: self.outbox.clone(),
        };
        lifecycle.spawn(joined_commits.run());
    }

    fn spawn_monitors(&self) {
        let reporter = HealthReporter {
            service: self.service.name.clone(),
            replica: self.membership.replica.clone(),
            health: self.health.clone(),
            lifecycle: self.lifecycle.clone(),
            peers: self.peers.clone(),
        };
        self.lifecycle.spawn(reporter.run());
        if self.service.is_passive {
            return;
        }

        let monitor = Monitor {
            service: self.service.name.clone(),
            vitals: self.vitals.clone(),
            standstills: StandstillDetector {
                bus: self.bus.clone(),
                database: self.database.clone(),
                lifecycle: self.lifecycle.clone(),
                membership: self.membership.clone(),
                subscriptions: self.subscriptions.clone(),
                heads: Default::default(),
            },
        };
        self.lifecycle.spawn(monitor.run());
    }

    fn committer(&self) -> Committer {
        Committer {
            store: self.database.store.clone(),
            factory: self.factory.clone(),
            dispatcher: self.dispatcher.clone(),
            lifecycle: self.lifecycle.clone(),
            random: self.random.clone(),
            has_sql_handlers: self.service.registry.runs_sql(),
        }
    }

    fn peer_listener(&self) -> PeerListener {
        let inquiries = Inquiries {
            bus: self.bus.clone(),
            database: self.database.clone(),
            vitals: self.vitals.clone(),
        };
        PeerListener {
            bus: self.bus.clone(),
            lifecycle: self.lifecycle.clone(),
            membership: self.membership.clone(),
            outbox: self.outbox.clone(),
            durability: self.durability.clone(),
            rivals: self.rivals.clone(),
            inquiries: Arc::new(inquiries),
        }
    }

    fn introduction(&self) -> Introduction {
        Introduction {
            service: self.service.clone(),
            bus: self.bus.clone(),
            membership: self.membership.clone(),
            database: self.database.clone(),
            random: self.random.clone(),
            heartbeat: self.heartbeat.clone(),
        }
    }

    fn election(&self) -> Election {
        Election {
            lifecycle: self.lifecycle.clone(),
            membership: self.membership.clone(),
            database: self.database.clone(),
            heartbeat: self.heartbeat.clone(),
        }
    }

    fn declarer(&self) -> Declarer {
        Declarer {
            service: self.service.clone(),
            store: self.database.store.clone(),
            bus: self.bus.clone(),
            factory: self.factory.clone(),
            dispatcher: self.dispatcher.clone(),
            history: self.history.clone(),
            subscriptions: self.subscriptions.clone(),
        }
    }

    pub(super) fn foreign_stream(&self, foreign: &Foreign) -> ForeignStream {
        ForeignStream {
            foreign: foreign.clone(),
            service: self.service.clone(),
            bus: self.bus.clone(),
            database: self.database.clone(),
            subscriptions: self.subscriptions.clone(),
            lifecycle: self.lifecycle.clone(),
        }
    }

    fn consumer(&self, foreign: Option<Foreign>) -> Consumer {
        Consumer {
            foreign,
            subscriptions: self.subscriptions.clone(),
            bus: self.bus.clone(),
            lifecycle: self.lifecycle.clone(),
            membership: self.membership.clone(),
            turns: self.turns.clone(),
            durability: self.durability.clone(),
            metrics: self.metrics.clone(),
            audit_wanted: self.audit_wanted.clone(),
            uncommitted: Default::default(),
        }
    }
}
