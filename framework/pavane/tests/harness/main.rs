//! The runtime's behaviour, through the public API and the harness.

mod change;
mod entities;
mod failures;
mod fixtures;
mod operators;
mod outside;
mod sagas;
mod sql;
mod views;
