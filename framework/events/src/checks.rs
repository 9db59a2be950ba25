//! What `saga!` and the derives tell the compiler about a plan, so that it can check handlers.
//!
//! `saga!` implements these traits for the marker type of each step. `#[handlers]` then demands
//! them, and a missing one shows its message on the user's own token.

#![allow(missing_docs, reason = "each trait's message says what it stands for")]

use std::marker::PhantomData;

use serde_json::Value;

use crate::event::Event;
use crate::saga::{Saga, Step};

#[diagnostic::on_unimplemented(
    message = "`{E}` is not a trigger of this step",
    label = "not in the step's line of `saga!`"
)]
pub trait TriggeredBy<E> {}

#[diagnostic::on_unimplemented(
    message = "`{E}` is neither a trigger nor the output of this step",
    label = "not in the step's line of `saga!`"
)]
pub trait Recalls<E> {}

#[diagnostic::on_unimplemented(message = "`{E}` is not the output of a last step of `{Self}`")]
pub trait EndsWith<E> {}

#[diagnostic::on_unimplemented(message = "no step of `{Self}` has `{E}` as its output")]
pub trait EmittedIn<E> {}

#[diagnostic::on_unimplemented(
    message = "this step is a child saga",
    label = "add `then = method` to make its output"
)]
pub trait Acts {}

#[diagnostic::on_unimplemented(
    message = "this step is not a child saga",
    label = "`then` needs `child = Saga` in `saga!`"
)]
pub trait Spawns: Step {
    type Child: Saga;
}

#[diagnostic::on_unimplemented(
    message = "the pivot cannot be undone",
    label = "write `compensate = none`"
)]
pub trait Reversible {}

#[diagnostic::on_unimplemented(
    message = "this step can write, and its saga may still be aborted after it has succeeded",
    label = "its writes would stand while the other steps are undone",
    note = "name a compensation, or mark the step `pivot` in `saga!`",
    note = "if it only reads, or its writes should outlast an abort, write `compensate = keep`"
)]
pub trait Final {}

/// Whether any field of the event is marked `searchable`.
pub const fn is_searchable<E: Event>() -> bool {
    let marks = E::FIELDS.as_bytes();
    let mut index = 0;
    while index < marks.len() {
        if marks[index] == b'?' {
            return true;
        }
        index += 1;
    }
    false
}

/// Asks whether `T` implements a trait.
///
/// An inherent item whose bounds hold is chosen over a trait's item of the same name. So the
/// inherent items below answer "yes", and the fallback traits answer "no".
pub struct Probe<T>(PhantomData<T>);

impl<T: schemars::JsonSchema> Probe<T> {
    pub fn schema() -> Option<Value> {
        let mut settings = schemars::generate::SchemaSettings::draft07();
        settings.inline_subschemas = true;
        let schema = settings.into_generator().into_root_schema_for::<T>();
        Some(schema.to_value())
    }
}

pub trait NoSchema {
    fn schema() -> Option<Value> {
        None
    }
}

impl<T> NoSchema for Probe<T> {}

impl<T: std::error::Error> Probe<T> {
    pub const IS_ERROR: bool = true;
}

pub trait NotAnError {
    const IS_ERROR: bool = false;
}

impl<T> NotAnError for Probe<T> {}
