//! Finds, installs and runs the servers that Pavane is developed and tested against.
//!
//! The examples, the tests and `pavane dev` all start their servers through this crate. The servers
//! listen only on loopback, and every function here blocks.

#![warn(missing_docs)]

mod install;
mod jaeger;
mod nats;
mod os;
mod port;
mod postgres;
mod process;
mod proxy;
mod servers;

// The hidden names are for Pavane's own tests.
#[doc(hidden)]
pub use install::{NATS_VERSION, NatsInstaller, apt_get, cache, once, run};
pub use jaeger::Jaeger;
pub use nats::Nats;
#[doc(hidden)]
pub use port::free_port;
pub use postgres::Postgres;
#[doc(hidden)]
pub use process::Process;
#[doc(hidden)]
pub use proxy::{Link, Proxy};
pub use servers::Servers;
