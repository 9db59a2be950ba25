//! One running replica of a service: builds its parts, starts them in order, and stops them.
//!
//! This is the only module that knows all of the parts. It gives each task the handles that the
//! task uses, and never the whole [`Replica`].

mod assemble;
mod introduce;
mod leader;
mod set_up;
mod shutdown;
mod start;

use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub(crate) use self::start::retry_while_starting;
use crate::bus::Bus;
use crate::definition::ServiceDefinition;
use crate::handles::admission::Admission;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::handles::handover::Handover;
use crate::handles::health::HealthCheck;
use crate::handles::history::History;
use crate::handles::joined::JoinedTurns;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::outbox::Outbox;
use crate::handles::peers::Peers;
use crate::handles::subscriptions::Subscriptions;
use crate::handles::timers::Timers;
use crate::handles::turns::Turns;
use crate::metrics::Metrics;
use crate::random::Random;
use crate::store::Store;
use crate::tasks::dispatch::Dispatcher;
use crate::tasks::election::{Heartbeat, Rivals};
use crate::tasks::journal::SentMarks;
use crate::tasks::overtake::ExpiredEvents;
use crate::tasks::publisher::Publisher;
use crate::tasks::vitals::VitalsReader;
use crate::turn::TurnFactory;
use crate::turn::gate::Gates;

/// What a replica runs on. The simulator gives it a store and a bus in memory.
pub(crate) struct Backends {
    pub store: Arc<dyn Store>,
    pub bus: Arc<dyn Bus>,
    /// Fixes all of the replica's randomness.
    pub seed: u64,
    /// Cancelling this ends the replica at once, as a crash would.
    pub killed: CancellationToken,
}

pub(crate) struct Replica {
    // What the service has once, whatever stores it may have.
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub peers: Peers,
    pub lifecycle: Arc<Lifecycle>,
    pub metrics: Arc<Metrics>,
    pub random: Arc<Random>,
    pub gates: Arc<Gates>,

    // What belongs to its store: the records, and the turns that change them.
    pub database: Arc<Database>,
    pub history: Arc<History>,
    pub turns: Arc<Turns>,
    pub factory: Arc<TurnFactory>,
    pub dispatcher: Arc<Dispatcher>,
    pub joined: Arc<JoinedTurns>,
    pub timers: Arc<Timers>,
    pub admission: Arc<Admission>,
    pub subscriptions: Arc<Subscriptions>,
    pub expired_events: Arc<ExpiredEvents>,
    /// Tells all who wait that a view has moved on.
    pub view_advanced: Arc<Notify>,

    // The store's lease.
    pub membership: Arc<Membership>,
    pub heartbeat: Arc<Heartbeat>,
    pub rivals: Arc<Rivals>,

    // The store's outbox and journal.
    pub outbox: Arc<Outbox>,
    pub handover: Arc<Handover>,
    pub publisher: Arc<Publisher>,
    pub sent_marks: Arc<SentMarks>,
    pub durability: Arc<Durability>,
    /// Wakes the auditor.
    pub audit_wanted: Arc<Notify>,

    pub health: Arc<HealthCheck>,
    pub vitals: Arc<VitalsReader>,
}
