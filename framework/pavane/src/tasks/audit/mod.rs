//! The auditor notices what the broker has lost, publishes this service's part of it again, and
//! reads the events that the service's consumer has skipped. It runs on the leader.
//!
//! # What a broker can lose, and how that is noticed
//!
//! ```text
//!   1                first                                                last
//!   . . . . . . . . . #  #  #  #  _  #  #  #  #  ?  #  #  #  #  #  #  #  #  . . . . . .
//!   \___ head ______/            hole         damaged                       \_ tail _/
//! ```
//!
//! | Loss | Cause | How it is noticed |
//! |---|---|---|
//! | The tail, or the whole stream | A crash before the disk was synced, a restore, or a deletion of the stream | The stream's *epoch* changes, as it does at every restart, election and deletion |
//! | The head | A purge | The first sequence rises sooner than the stream's limits explain |
//! | A hole | A message was deleted | The stream counts fewer messages than sequences |
//! | A damaged message | Its checksum is wrong | Only a service that tries to read it sees the gap, and it asks all services to publish it again |
//! | The consumer | It was deleted, or lost with the stream | Its time of creation changes |
//!
//! A lost tail is the worst of these, because NATS then uses the same sequences again. A consumer
//! may skip the new messages, and an ack that is still on its way may acknowledge one of them. So
//! each round notes a *checkpoint*: the sequence and the time of the stream's last message. While
//! the epoch stays the same, that is nearly all that a round does. When the epoch changes, the
//! auditor goes back to the newest checkpoint whose message is still there, and doubts all that
//! came after it.
//!
//! # A round, and what holds if the auditor dies during it
//!
//! ```text
//!   observe -> go back -> begin a repair -> read skipped events -> SAVE POSITION -> prune, replay
//!      ^                                                                                |
//!      +------------------- the repair goes on, a page at a time <----------------------+
//! ```
//!
//! The position is saved only after all that the round has found is dealt with or stored. Until
//! then, the next auditor compares the stream with the old position, and finds the same losses.
//!
//! | If it dies after | Then |
//! |---|---|
//! | [observing](observe) | Nothing has changed that the next round would not do again. |
//! | [going back](rewind) | The views read some events twice, and drop the repeats. A consumer that was made again differs from the saved one, so its acks are not trusted. |
//! | beginning a [repair] | The repair is stored or finished. The loss is found again, and the two repairs are merged. |
//! | reading [skipped] events | They are read again, and their inbox records show them to be duplicates. |
//! | saving the [position] | The store holds every earlier write of the round, as [`WriteChain`] makes sure. |
//! | [pruning](prune) | Only rows that the saved position and the repair no longer need are gone. |
//! | part of a [replay] | The request is still listed, and is carried out again from its start. |
//! | part of a page of the repair | The page is done again, and readers drop any event that comes twice. |
//!
//! Other teams' streams cannot be repaired. Each has a simpler auditor of its own, in [`foreign`].

mod acks;
mod auditor;
mod damage;
mod finding;
pub(crate) mod foreign;
mod gaps;
mod loss;
mod notices;
mod observe;
mod position;
mod prune;
mod range_reader;
mod repair;
mod replay;
mod rewind;
mod skipped;
mod write_chain;

use std::time::Duration;

pub(crate) use self::auditor::Auditor;
pub(crate) use self::damage::DamageReporter;
pub(crate) use self::loss::LossFinder;
pub(crate) use self::notices::Notices;
pub(crate) use self::observe::Observer;
pub(crate) use self::prune::Pruner;
#[cfg(feature = "testing")]
pub(crate) use self::repair::Repair;
pub(crate) use self::repair::Repairer;
pub(crate) use self::replay::Replayer;
pub(crate) use self::rewind::Rewinder;
pub(crate) use self::skipped::SkippedEvents;
pub(crate) use self::write_chain::WriteChain;

/// The pause between two rounds.
const ROUND_INTERVAL: Duration = Duration::from_secs(1);

/// How long a consumer's acks are distrusted after the epoch has changed, or after replicas of
/// different builds have run together. No ack can be on its way for so long.
const DISTRUST_PERIOD: Duration = Duration::from_secs(20);
