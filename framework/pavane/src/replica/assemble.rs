//! Builds a replica's parts. Nothing runs yet.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{Backends, Replica};
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::handles::facts::LiveFacts;
use crate::handles::handover::Handover;
use crate::handles::health::HealthCheck;
use crate::handles::history::History;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::outbox::Outbox;
use crate::handles::peers::Peers;
use crate::handles::relay_health::RelayHealth;
use crate::handles::subscriptions::Subscriptions;
use crate::handles::timers::Timers;
use crate::handles::turns::{Queues, Turns};
use crate::handles::verification::Verification;
use crate::metrics::Metrics;
use crate::random::Random;
use crate::tasks::calls::Calls;
use crate::tasks::dispatch::Dispatcher;
use crate::tasks::election::{Heartbeat, RivalCheck, Rivals};
use crate::tasks::journal::SentMarks;
use crate::tasks::overtake::ExpiredEvents;
use crate::tasks::publisher::Publisher;
use crate::tasks::vitals::VitalsReader;
use crate::turn::TurnFactory;
use crate::turn::gate::Gates;

impl Replica {
    /// The replica shuts down when `stopping` is cancelled. The queues are for [`Self::start`].
    pub fn assemble(
        service: ServiceDefinition,
        backends: Backends,
        stopping: CancellationToken,
    ) -> (Arc<Self>, Queues) {
        let Backends {
            store,
            bus,
            seed,
            killed,
        } = backends;
        let service = Arc::new(service);
        let random = Arc::new(Random::with_seed(seed));
        let metrics = Arc::new(Metrics::new(&service.name));
        let lifecycle = Arc::new(Lifecycle::new(
            service.name.clone(),
            stopping,
            killed.clone(),
        ));
        let peers = Peers::new(bus.clone());
        let id = format!("{}-{:08x}", service.name, random.u32());
        let membership = Arc::new(Membership::new(id.into()));

        // The store, and the way from a commit to the journal.
        let handover = Arc::new(Handover::default());
        let database = Arc::new(Database::new(
            store.clone(),
            Verification::new(membership.clone()),
            if service.is_passive {
                None
            } else {
                Some(handover.clone())
            },
            killed.clone(),
        ));
        let history = Arc::new(History::default());
        let timers = Arc::new(Timers::default());
        let outbox = Arc::new(Outbox::new(
            membership.clone(),
            peers.clone(),
            handover.clone(),
            timers.clone(),
        ));
        let durability = Arc::new(Durability::new(database.clone(), killed));

        // Turns, and what follows from them.
        let (turns, queues) = Turns::new(durability.clone());
        let turns = Arc::new(turns);
        let gates = Arc::new(Gates::new(&service.registry));
        let facts = LiveFacts {
            bus: bus.clone(),
            lifecycle: lifecycle.clone(),
            membership: membership.clone(),
            database: database.clone(),
            history: history.clone(),
        };
        let factory = Arc::new(TurnFactory::new(
            service.clone(),
            membership.replica.clone(),
            store.clone(),
            random.clone(),
            gates.clone(),
            Box::new(facts),
        ));
        let calls = Arc::new(Calls {
            service: service.name.clone(),
            lifecycle: lifecycle.clone(),
            database: database.clone(),
            durability: durability.clone(),
            turns: turns.clone(),
            gates: gates.clone(),
            metrics: metrics.clone(),
        });
        let expired_events = Arc::new(ExpiredEvents::default());
        let dispatcher = Arc::new(Dispatcher {
            store,
            outbox: outbox.clone(),
            calls,
            gates: gates.clone(),
            expired_events: expired_events.clone(),
            metrics: metrics.clone(),
        });

        // The lease, and the publishing that a leader has to be able to do.
        let relay_health = RelayHealth::new(lifecycle.clone());
        let rivals = Arc::new(Rivals::default());
        let rival_check = RivalCheck {
            service: service.clone(),
            lifecycle: lifecycle.clone(),
            membership: membership.clone(),
            database: database.clone(),
            peers: peers.clone(),
            rivals: rivals.clone(),
        };
        let heartbeat = Arc::new(Heartbeat::new(
            service.clone(),
            bus.clone(),
            membership.clone(),
            database.clone(),
            history.clone(),
            relay_health.clone(),
            rival_check,
        ));
        let publisher = Arc::new(Publisher {
            service: service.clone(),
            bus: bus.clone(),
            database: database.clone(),
            turns: turns.clone(),
            metrics: metrics.clone(),
            health: relay_health,
        });
        let sent_marks = Arc::new(SentMarks::new(database.clone(), membership.clone()));

        // What it says about itself.
        let subscriptions = Arc::new(Subscriptions {
            service: service.clone(),
            database: database.clone(),
            history: history.clone(),
        });
        let health = Arc::new(HealthCheck {
            bus: bus.clone(),
            lifecycle: lifecycle.clone(),
            membership: membership.clone(),
            database: database.clone(),
        });
        let vitals = Arc::new(VitalsReader {
            replica: membership.replica.clone(),
            subscription: if service.is_passive {
                None
            } else {
                Some(subscriptions.events())
            },
            bus: bus.clone(),
            database: database.clone(),
            lifecycle: lifecycle.clone(),
        });

        let replica = Self {
            service,
            bus,
            peers,
            lifecycle,
            metrics,
            random,
            gates,
            database,
            history,
            turns,
            factory,
            dispatcher,
            joined: Arc::default(),
            timers,
            admission: Arc::default(),
            subscriptions,
            expired_events,
            view_advanced: Arc::default(),
            membership,
            heartbeat,
            rivals,
            outbox,
            handover,
            publisher,
            sent_marks,
            durability,
            audit_wanted: Arc::default(),
            health,
            vitals,
        };
        (Arc::new(replica), queues)
    }
}
