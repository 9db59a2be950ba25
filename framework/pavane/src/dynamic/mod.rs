//! Sagas and handlers that are defined at run time, for example from a file.
//!
//! `saga!` and `#[handlers]` turn Rust types into the values of this module. A program that has no
//! such types, like Pavane's gateway, builds the values itself:
//!
//! 1. A [`SagaDefinition`] holds a plan, and an [`EventDefinition`] for each event in it.
//! 2. A type implements [`Handlers`](crate::Handlers), and adds a [`HandlerDefinition`] to the
//!    [`Registry`] for each step that it serves. Its [`Method`]s get their events as JSON.
//! 3. A [`SagaClient`] starts, reads and cancels sagas of that kind, and finishes their steps.
//!
//! ```
//! use std::sync::Arc;
//! use std::time::Duration;
//!
//! use pavane::Handlers;
//! use pavane::dynamic::*;
//! use pavane::protocol::{Json, Plan, PlanStep, RawVerdict, StepSet};
//! use pavane::testing::Harness;
//!
//! /// Serves the only step of a saga, which succeeds with the body of its request.
//! struct Echo(SagaDefinition);
//!
//! impl Handlers for Echo {
//!     fn register(self: Arc<Self>, registry: &mut Registry) {
//!         let saga = self.0.clone();
//!         let reads = vec![saga.request().name.clone()];
//!         let output = saga.step(0).output.clone();
//!         let forward = Method::plain(reads, move |_cx, events| {
//!             Ok(Answer::Succeeded(output.payload(events[0].body.clone())))
//!         });
//!
//!         let serves = Serves::Step { saga, index: 0, may_wait: false };
//!         registry.add(HandlerDefinition::new(serves, forward));
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> pavane::Result<()> {
//! let plan = Plan::new(vec![PlanStep {
//!     name: "Echo".into(),
//!     parents: StepSet::EMPTY,
//!     pivot: false,
//!     deadline: None,
//! }])?;
//! let request = EventDefinition::untyped("echo.asked");
//! let step = StepDefinition::new(vec![request], EventDefinition::untyped("echo.answered"));
//! let saga = SagaDefinition::new("echo", plan, None, vec![step])?;
//!
//! let harness = Harness::new();
//! let handlers = saga.clone();
//! let service = harness
//!     .service("echo", move |service| service.handle(Echo(handlers.clone())))
//!     .await;
//!
//! let client = SagaClient::new(&service, &saga);
//! let started = client.start("e-1", Json::of(&"hello")?, Duration::from_secs(5)).await?;
//! assert_eq!(started.status.verdict, Some(RawVerdict::Commit));
//! # Ok(())
//! # }
//! ```
//!
//! This module uses types of [`protocol`](crate::protocol), whose Rust API may change in any
//! release.

#[doc(inline)]
pub use pavane_events::dynamic::{
    DecodeError, DefinitionError, EventDefinition, SagaDefinition, StepDefinition,
};

pub use crate::handler::definition::{HandlerDefinition, Policy, Serves};
pub use crate::handler::method::{Answer, Method};
pub use crate::handler::registry::Registry;
pub use crate::service::{SagaClient, SagaStatus, Started, StepResult};
