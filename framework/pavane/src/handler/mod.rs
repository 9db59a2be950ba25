//! What users' handlers see and return, and the registry that holds them with their types erased.
//!
//! Nothing here runs a handler or touches a store. A turn gives a method a [`context::Context`],
//! and afterwards applies the [`effects::Effects`] that the method left in it.

pub(crate) mod batch_view;
pub(crate) mod call;
pub(crate) mod context;
pub(crate) mod definition;
pub(crate) mod effects;
pub(crate) mod entities;
pub(crate) mod failure;
#[doc(hidden)]
pub(crate) mod from_sql;
#[doc(hidden)]
pub(crate) mod glue;
mod manifest;
pub(crate) mod masking;
pub(crate) mod method;
pub(crate) mod outcome;
pub(crate) mod plain;
pub(crate) mod registered;
pub(crate) mod registry;
pub(crate) mod requests;
pub(crate) mod span;
pub(crate) mod subscriptions;
pub(crate) mod unit_test;
