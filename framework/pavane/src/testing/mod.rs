//! Tests of sagas that need no server: a [`Harness`] in virtual time, and a seeded [`Simulation`] of faults.
//!
//! Both run your real handlers on the real runtime. `docs/testing.md` walks through them.

mod aftermath;
mod answers;
pub(crate) mod broker;
mod callers;
mod cluster;
mod flaws;
mod harness;
mod hazard;
mod hooked_store;
mod member;
mod memory_bus;
mod memory_store;
pub(crate) mod probe;
mod promises;
mod recovery;
mod run;
mod simulation;
mod stored_keys;
mod storm;
mod timeline;
mod weather;
pub(crate) mod world;

pub use harness::Harness;
pub use pavane_protocol::{Action, Envelope, Phase, Resolution, Target};
pub use probe::Fault;
pub use simulation::{Report, Simulation};

#[doc(hidden)]
pub use self::{flaws::Flaw, hazard::Hazard};
#[doc(hidden)]
pub use crate::tasks::journal::read_journal_bytes;
