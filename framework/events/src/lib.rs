//! Declares the events, entities and sagas of Pavane, without its runtime.
//!
//! Services that take part in one saga have to agree on its events and its plan. Put those in a
//! small crate that depends on this one and on `serde`, and share it between teams. It compiles no
//! async runtime, NATS client or database driver.
//!
//! ```
//! use pavane_events::{Event, Saga, saga};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Event, Serialize, Deserialize)]
//! #[event("orders.requested")]
//! pub struct PlaceOrder {
//!     pub cents: u64,
//! }
//!
//! #[derive(Event, Serialize, Deserialize)]
//! #[event("orders.placed")]
//! pub struct OrderPlaced {
//!     pub cents: u64,
//! }
//!
//! #[derive(Event, Serialize, Deserialize)]
//! #[event("payments.charged")]
//! pub struct Charged;
//!
//! #[derive(Debug, Event, Serialize, Deserialize)]
//! #[event("payments.declined")]
//! pub struct Declined;
//!
//! saga! {
//!     pub Checkout(deadline = "30s") {
//!         Place: PlaceOrder => OrderPlaced;
//!         Charge: OrderPlaced => Charged | Declined;
//!     }
//! }
//!
//! assert_eq!(OrderPlaced::NAME, "orders.placed");
//! assert_eq!(Checkout::KIND, "checkout");
//! assert_eq!(Checkout::definition().handler_name(1), "checkout.Charge");
//! ```
//!
//! A service depends on the shared crate and on `pavane`, and uses these types as if it had
//! declared them itself. It does not need this crate, since `pavane` has the same traits and macros
//! under the same names. The documentation of `pavane` lists every option of the macros.

#![warn(missing_docs)]

// The macros name this crate, also in its own tests.
extern crate self as pavane_events;

mod checks;
mod decode;
pub mod dynamic;
mod event;
mod saga;
mod secret;

pub use event::{Entity, Event, Never, Upcast, UpcastError};
#[doc = include_str!("macros/entity.md")]
pub use pavane_macros::SharedEntity as Entity;
#[doc = include_str!("macros/event.md")]
pub use pavane_macros::SharedEvent as Event;
#[doc = include_str!("macros/saga.md")]
pub use pavane_macros::shared_saga as saga;
pub use saga::{Saga, Step};
/// The JSON value that an [`Upcast`] function changes.
pub use serde_json::Value;

/// For generated code alone. It can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use inventory;
    pub use pavane_protocol::Payload;
    pub use serde_json::Value;

    pub use crate::checks::*;
    pub use crate::event::IntoUpcastError;
    pub use crate::saga::{decode_rejection, define_saga};
    pub use crate::secret::SecretFields;
}

/// For the `pavane` crate alone, which is released along with this one.
#[doc(hidden)]
pub mod __runtime {
    pub use crate::decode::{decode, unreadable, upcast};
    // Importing these from the crate's root would also import the derives of the same names.
    // `pavane` has derives of its own, whose code names `pavane` instead of this crate.
    pub use crate::event::{Entity, Event};
    pub use crate::secret::{add_field_if_secret, add_secrets_of_type, explain_mismatch};
}
