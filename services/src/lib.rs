//! Two example systems, written on Pavane's public API.
//!
//! Read the [`shop`] first. The [`trip`] agency adds parallel steps, a child saga and calls to
//! another company. The other modules are support that both examples use.

mod amounts;
pub mod launch;
pub mod shop;
pub mod simulate;
pub mod trip;
mod web;
