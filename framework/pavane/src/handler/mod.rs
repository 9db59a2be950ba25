//! What users' handlers see and return, and the registry that holds them with their types erased.

pub(crate) mod batch_view;
pub mod call;
pub mod context;
pub mod entities;
#[doc(hidden)]
pub mod from_sql;
#[doc(hidden)]
pub mod glue;
pub mod manifest;
pub mod outcome;
pub(crate) mod plain;
#[doc(hidden)]
pub mod registry;
#[doc(hidden)]
pub mod spec;
