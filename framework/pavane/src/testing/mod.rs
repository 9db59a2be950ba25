//! Tests of sagas that need no server: a [`Harness`] in virtual time, and a seeded [`Simulation`]
//! of faults.
//!
//! Both run your real handlers on the real runtime, over a broker in memory. A service's store is
//! in memory too, unless you give the service a real database. `docs/testing.md` walks through
//! them.

// From the top down:
//
// - `simulation` runs one seed, and `harness` is what a test calls.
// - `faults` brings about outages and losses of data, and `checker` judges what came of them.
// - `cluster` keeps the services' replicas running, on the `broker` and on a `memory_store` or a
//   real `database`.
// - `environment` is the one source of time and randomness, and `process` is where a replica can
//   crash.
//
// A seed must fix a run. So every random choice comes from the environment, every `select!` and
// `join!` is biased, and nothing iterates over a hash map.

mod broker;
mod checker;
mod cluster;
mod database;
mod environment;
mod faults;
mod flaws;
mod harness;
mod hooked_store;
mod interceptor;
mod memory_bus;
mod memory_store;
mod process;
mod simulation;
mod stored_keys;
mod timeline;

pub use pavane_protocol::{Action, Envelope, Phase, Resolution, Target};

#[doc(hidden)]
pub use self::faults::FaultKind;
#[doc(hidden)]
pub use self::flaws::Flaw;
pub use self::harness::Harness;
pub use self::interceptor::Fault;
pub use self::simulation::{Report, Simulation};
#[doc(hidden)]
pub use crate::tasks::journal::read_journal_bytes;
