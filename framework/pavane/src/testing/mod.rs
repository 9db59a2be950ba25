//! Tests of sagas that need no server: a [`Harness`] in virtual time, and a seeded [`Simulation`] of faults.
//!
//! Both run your real handlers on the real runtime. `docs/testing.md` walks through them.

pub(crate) mod broker;
mod cluster;
mod harness;
pub(crate) mod probe;
mod promises;
mod simulation;
mod timeline;
pub(crate) mod world;

pub use harness::Harness;
pub use pavane_protocol::{Action, Envelope, Phase, Resolution, Target};
pub use probe::Fault;
pub use simulation::{Report, Simulation};

#[doc(hidden)]
pub use crate::{journal::read_journal_bytes, shared::Flaw};
