//! What the HTTP routes of both examples share.
//!
//! A route can return [`pavane::Error`], which answers with a fitting status and a JSON body.

use pavane::prelude::*;
use pavane::{Error, ErrorKind, MAX_ID_BYTES, Versioned};

/// The most entries that a route lists.
pub const LIST_LIMIT: usize = 1000;

/// How an order or a trip has turned out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Pending,
    Confirmed,
    Cancelled,
}

/// Reads an entity with [`Service::get`], and answers 404 if it does not exist.
pub async fn get_or_404<T: Entity>(service: &Service, key: &str) -> Result<Versioned<T>, Error> {
    match service.get(key).await? {
        Some(entity) => Ok(entity),
        None => Err(Error::NotFound(format!("there is no {} {key:?}", T::NAME))),
    }
}

/// The error for a saga that was just started, and whose entity is missing. That happens only if
/// a database failover has lost the start. It answers 503, so that the caller tries again.
pub fn start_was_lost() -> Error {
    Error::new(ErrorKind::StoreUnavailable, "a failover has lost the start")
}

/// Refuses a field of a request whose value could not be an entity's key.
pub fn validate_key(field: &str, value: &str) -> Result<(), Error> {
    if value.is_empty() || value.len() > MAX_ID_BYTES {
        let problem = format!("{field} must be 1 to {MAX_ID_BYTES} bytes long");
        return Err(Error::Invalid(problem));
    }
    Ok(())
}
