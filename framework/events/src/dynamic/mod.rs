//! Events and sagas as values.
//!
//! `#[derive(Event)]` and `saga!` turn types into these definitions. A program that learns its
//! sagas at run time, for example from a file, builds them itself. `pavane::dynamic` adds what it
//! takes to serve them.

mod event;
mod saga;

pub use event::EventDefinition;
pub use saga::{DefinitionError, SagaDefinition, StepDefinition};

pub use crate::decode::DecodeError;
