//! The runtime's behaviour, through the public API and the harness.

mod answers;
mod asyncapi;
mod cancelled_timers;
mod change;
mod children;
mod deadlines;
mod entities;
mod exports;
mod failures;
mod fixtures;
mod foreign;
mod guests;
mod obligations;
mod operators;
mod outside;
mod overload;
mod pivot;
mod retry_after;
mod sagas;
mod sql;
mod timers;
mod values;
mod views;
mod waiting;
