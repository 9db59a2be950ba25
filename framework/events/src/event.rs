//! Events and entities: types that are kept as JSON under a name and a version.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Changes a body of the given version into one of the next version.
pub type Upcast = fn(u32, &mut Value) -> Result<(), UpcastError>;

/// Why an [`Upcast`] failed. `?` turns any error into one.
pub type UpcastError = Box<dyn std::error::Error + Send + Sync>;

/// Something that happened. Implement it with `#[derive(Event)]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an event",
    note = "add `#[derive(Event)]` and `#[event(\"its.wire.name\")]` to `{Self}`",
    note = "a pool, a `Service` or a client is no parameter of a handler: take `&mut PgConnection`, or keep it in `self`"
)]
pub trait Event: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name on the wire.
    const NAME: &'static str;
    /// The version of the body's shape.
    const VERSION: u32 = 1;
    /// Brings older bodies up to date. Without it they are decoded as they are.
    const UPCAST: Option<Upcast> = None;
    /// The marked fields, with commas between them: `?name` is searchable, and `!name` is secret.
    #[doc(hidden)]
    const FIELDS: &'static str = "";
    /// If the type stands for a saga's verdict: the saga's kind, and the name of the signal.
    #[doc(hidden)]
    const SIGNAL: Option<(&'static str, &'static str)> = None;

    /// The JSON Schema of the body, if the type derives `schemars::JsonSchema`.
    #[doc(hidden)]
    fn schema() -> Option<Value> {
        None
    }
}

/// State that a service keeps under a key. Implement it with `#[derive(Entity)]`.
#[diagnostic::on_unimplemented(
    note = "add `#[derive(Entity)]` and `#[entity(\"its_stored_name\")]` to `{Self}`"
)]
pub trait Entity: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name in the store.
    const NAME: &'static str;
    /// The version of the stored shape.
    const VERSION: u32 = 1;
    /// Brings older values up to date. Without it they are decoded as they are.
    const UPCAST: Option<Upcast> = None;
}

/// The rejection of a step that has none.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Never {}

impl Event for Never {
    const NAME: &'static str = "never";
}

/// What the function in `upcast = ..` may fail with: any error, or `pavane::Failure`, which cannot
/// implement `std::error::Error`.
pub trait IntoUpcastError {
    /// Boxes the error.
    fn into_upcast_error(self) -> UpcastError;
}

impl<E: Into<UpcastError>> IntoUpcastError for E {
    fn into_upcast_error(self) -> UpcastError {
        self.into()
    }
}
