//! Choreographed sagas over NATS JetStream, with no saga server.
//!
//! A saga is a business transaction that spans several services. Each service does one step in its
//! own database, and publishes an event that triggers the next. If a step rejects, the steps that
//! have succeeded are compensated, which means that each runs a method that undoes it.
//!
//! Pavane commits a handler's changes and its events in one transaction, and handles each event
//! once. So a saga either completes or is undone, whatever crashes.
//!
//! # Example
//!
//! A transfer takes money from one account, and then gives it to another. The second account does
//! not exist, so the first is refunded.
//!
//! ```
//! use pavane::prelude::*;
//!
//! // Events say what has happened. Their names are what other services subscribe to.
//! #[derive(Event, Serialize, Deserialize)]
//! #[event("transfers.requested")]
//! pub struct Requested {
//!     from: String,
//!     to: String,
//!     cents: u64,
//! }
//!
//! #[derive(Event, Serialize, Deserialize)]
//! #[event("transfers.debited")]
//! pub struct Debited {
//!     to: String,
//!     cents: u64,
//! }
//!
//! #[derive(Event, Serialize, Deserialize)]
//! #[event("transfers.credited")]
//! pub struct Credited;
//!
//! #[derive(Debug, Event, Serialize, Deserialize)]
//! #[event("transfers.insufficient_funds")]
//! pub struct InsufficientFunds;
//!
//! #[derive(Debug, Event, Serialize, Deserialize)]
//! #[event("transfers.unknown_account")]
//! pub struct UnknownAccount;
//!
//! // Each line is a step: its trigger, the event of its success, and that of its rejection.
//! saga! {
//!     pub Transfer(deadline = "30s") {
//!         Debit: Requested => Debited | InsufficientFunds;
//!         Credit: Debited => Credited | UnknownAccount, pivot;
//!     }
//! }
//!
//! // An entity is state that the service keeps under a key.
//! #[derive(Default, Entity, Serialize, Deserialize)]
//! #[entity("account")]
//! struct Account {
//!     cents: u64,
//! }
//!
//! impl Account {
//!     fn deposit(&mut self, cents: u64) -> Result<()> {
//!         self.cents = self.cents.checked_add(cents).ok_or("the balance overflows")?;
//!         Ok(())
//!     }
//! }
//!
//! struct Bank;
//!
//! #[pavane::handlers]
//! impl Bank {
//!     #[step(Transfer::Debit, compensate = refund)]
//!     fn debit(
//!         &self,
//!         request: &Requested,
//!         #[key(&request.from)] account: &mut One<Account>,
//!     ) -> Outcome<Debited, InsufficientFunds> {
//!         let Some(left) = account.or_default().cents.checked_sub(request.cents) else {
//!             return reject(InsufficientFunds);
//!         };
//!         account.set(Account { cents: left });
//!         Ok(Debited {
//!             to: request.to.clone(),
//!             cents: request.cents,
//!         })
//!     }
//!
//!     fn refund(
//!         &self,
//!         request: &Requested,
//!         #[key(&request.from)] account: &mut One<Account>,
//!     ) -> Result<()> {
//!         account.existing()?.deposit(request.cents)
//!     }
//!
//!     // The pivot is the step that is never undone, so it needs no compensation.
//!     #[step(Transfer::Credit, compensate = none)]
//!     fn credit(
//!         &self,
//!         debited: &Debited,
//!         #[key(&debited.to)] account: &mut One<Account>,
//!     ) -> Outcome<Credited, UnknownAccount> {
//!         let Some(account) = account.as_mut() else {
//!             return reject(UnknownAccount);
//!         };
//!         account.deposit(debited.cents)?;
//!         Ok(Credited)
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<()> {
//! # let folder = tempfile::tempdir()?;
//! # let nats = pavane_dev::Nats::start(folder.path())?;
//! # // SAFETY: no other thread is running yet.
//! # unsafe {
//! #     std::env::set_var("NATS_URL", nats.url());
//! #     std::env::set_var("PAVANE_DATA", folder.path());
//! # }
//! let bank = Service::from_env("bank")?.handle(Bank).spawn().await?;
//! bank.update("ann", |account: &mut One<Account>, _cx| {
//!     account.or_default().deposit(800)
//! })
//! .await?;
//!
//! let request = Requested {
//!     from: "ann".into(),
//!     to: "nobody".into(),
//!     cents: 500,
//! };
//! let transfer = bank.start::<Transfer>("transfer-1", &request).await?;
//! let verdict = transfer.settled().await?;
//!
//! assert!(!verdict.is_committed());
//! assert_eq!(bank.get::<Account>("ann").await?.unwrap().value.cents, 800);
//! # Ok(bank.stop().await?)
//! # }
//! ```
//!
//! One service serves both steps here. Each step could as well be served by another program with a
//! database of its own.
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | declare events, entities and flows | [`derive@Event`], [`derive@Entity`], [`saga!`] |
//! | write steps, reactions and views | [`handlers`], [`macro@view`], [`Context`] |
//! | run a service, and start sagas | [`Service`], [`ServiceBuilder`], [`Config`] |
//! | share events between teams, without the runtime | the crate `pavane-events` |
//! | call a handler in a unit test | [`Call::for_test`], [`Context::inspect`], [`One::new`] |
//! | define sagas and handlers at run time | [`dynamic`] |
//! | write a tool that reads the stream or sends operator commands | [`admin`] |

#![warn(missing_docs)]

// To change the runtime, start at `turn` (one transaction), `record` (what is stored) and `tasks`
// (the loops). `tests/layers.rs` lists the modules from the top down, and `docs/architecture.md`
// explains them.

// The macros name this crate, also in its own tests.
extern crate self as pavane;

pub mod admin;
mod bus;
mod config;
mod definition;
pub mod dynamic;
mod flaw;
mod foreign;
mod handler;
mod handles;
mod metrics;
mod model;
mod random;
mod record;
mod replica;
mod service;
mod store;
mod tasks;
#[cfg(feature = "telemetry")]
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod turn;
#[cfg(feature = "axum")]
pub mod web;

pub use bus::install_tls_provider;
pub use config::{Config, Nats};
pub use foreign::{Foreign, Identity, ReadFrom};
pub use handler::call::{Call, Token};
pub use handler::context::Context;
pub use handler::entities::{Many, One, partner};
pub use handler::failure::Failure;
pub use handler::outcome::{Child, Deferred, Outcome, Result, Stop, fatal, reject, skip, wait};
pub use handler::registry::Handlers;
pub use handler::unit_test::{Inspection, TimerChange};
pub use handles::health::Health;
pub use model::error::{Error, ErrorKind, Problem};
pub use model::http_limits::HttpLimits;
pub use model::saga::{Abort, Aborted, Committed, Settled, Status, Verdict};
pub use model::trace::continue_trace;
pub use model::vitals::Vitals;
#[doc(inline)]
pub use pavane_events::__runtime::{Entity, Event};
#[doc(inline)]
pub use pavane_events::{Never, Saga, Step, Upcast, UpcastError};
#[doc = include_str!("macros/entity.md")]
pub use pavane_macros::Entity;
#[doc = include_str!("macros/event.md")]
pub use pavane_macros::Event;
#[doc = include_str!("macros/handlers.md")]
pub use pavane_macros::handlers;
#[doc = include_str!("macros/saga.md")]
pub use pavane_macros::saga;
#[doc = include_str!("macros/view.md")]
pub use pavane_macros::view;
pub use pavane_protocol::{Cancellation, EventId, Finish, MAX_ID_BYTES, Payload, Phase, Version};
pub use pavane_protocol::{DurationError, parse_duration, parse_time_limit};

pub use service::{
    Parked, Pending, Pool, SagaHandle, Service, ServiceBuilder, Updated, Versioned, ViewReader,
    asyncapi, manifests, shutdown_signal, spawn_all,
};
pub use sqlx;
pub use store::Sql;
#[cfg(feature = "postgres")]
pub use store::postgres::migration_sql;
#[cfg(feature = "telemetry")]
pub use telemetry::{Prometheus, Telemetry};
pub use tokio_util::sync::CancellationToken;

/// What a service's code needs.
pub mod prelude {
    pub use serde::{Deserialize, Serialize};

    pub use crate::{
        Abort, Aborted, Call, Child, Committed, Context, Deferred, Entity, Event, Many, One,
        Outcome, Result, Saga, Service, Settled, Verdict, fatal, reject, saga, skip, wait,
    };
}

/// The events, plans and reports that services exchange, as they are on the wire.
///
/// Tools need these types to use [`admin`]. A service's handlers do not.
///
/// What they describe is stable: a release reads the messages and the stored data of earlier
/// ones. The Rust API is not. Its names, fields and variants may change in any release, so a
/// program that uses this module should depend on one exact version of Pavane.
pub mod protocol {
    pub use pavane_protocol::*;
}

/// For generated code alone. It can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use pavane_events::__private::*;

    pub use crate::handler::from_sql::FromSql;
    pub use crate::handler::glue::*;
    pub use crate::handler::method::{Mode, Prepared};
    pub use crate::store::Database;
}
