//! Deliberate bugs, each of which defeats one of the runtime's safeguards. Pavane's tests require
//! the simulator to notice each of them.
//!
//! A flaw is planted by wrapping a replica's store or bus, so that the runtime's own code stays
//! free of it.

mod bus;
mod store;

use std::sync::Arc;

use crate::bus::Bus;
use crate::store::Store;

/// A safeguard that is defeated on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The store forgets which events have been handled.
    NoInbox,
    /// The store drops the record by which an abort keeps a step from running later.
    NoFence,
    /// The store forgets that an outside call has been made, so one that fails is taken to have had
    /// no effect.
    BegunCleared,
    /// The store forgets which compensations and completions earlier builds have promised.
    ObligationsForgotten,
    /// The store does not lock an entity or timer that is absent.
    AbsentKeysUnlocked,
    /// Only a new epoch shows that the store has gone back in time.
    NoWitness,
    /// Every reading of the store's clock is believed.
    TrustsClock,
    /// The store forgets the watermark, so a longer horizon makes old events look new.
    HorizonRevives,
    /// The store forgets the filters of earlier builds, so a consumer that is made again lacks
    /// them.
    FiltersForgotten,
    /// The store says that every commit is in the journal, so events are acknowledged and callers
    /// answered too early.
    JournalNotAwaited,
    /// The store gives a repair no outbox rows to publish again.
    NoRepair,
    /// The store hides from the auditor that it has gone back since the auditor last saved its
    /// position.
    BlindAuditSave,
    /// The store drops a leader's request for relief, so a leader that cannot publish keeps the
    /// lease.
    NoRelief,

    /// The bus acknowledges each event as it delivers it.
    AckBeforeCommit,
    /// The bus takes the end of a follower's copy for the end of the event stream.
    TrustsFollowers,
    /// The bus says that the event stream drops messages by itself, so a purge is not repaired.
    PurgeIsExpiry,
    /// The bus hides the requests to publish damaged events again.
    DamageIgnored,
    /// The bus gives nothing to the auditor that reads a foreign stream a second time.
    NoForeignAuditor,

    /// An empty or copied store is given whatever consent it asks for.
    NoConsent,

    /// A cancel of an unknown id is announced as an abort.
    UnknownIsAborted,
    /// An `at_most_once` step rejects past the pivot, and the owner lets it.
    RejectsPastPivot,
}

impl Flaw {
    /// Returns a store that has this flaw, if the flaw is one of the store.
    pub(super) fn plant_in_store(self, store: Arc<dyn Store>) -> Arc<dyn Store> {
        store::wrap(store, self)
    }

    /// Returns a bus that has this flaw, if the flaw is one of the bus.
    pub(super) fn plant_in_bus(self, bus: Arc<dyn Bus>) -> Arc<dyn Bus> {
        bus::wrap(bus, self)
    }

    /// The flaws that change a decision inside a turn, where no wrapper can reach.
    pub(super) fn in_turn(self) -> Option<crate::flaw::Flaw> {
        match self {
            Self::UnknownIsAborted => Some(crate::flaw::Flaw::UnknownIsAborted),
            Self::RejectsPastPivot => Some(crate::flaw::Flaw::RejectsPastPivot),
            _ => None,
        }
    }
}
