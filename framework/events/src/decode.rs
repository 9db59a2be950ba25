//! Reads the body of an event or entity, which an older or a newer build may have written.

use pavane_protocol::{Json, Payload};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::event::{Event, Upcast, UpcastError};
use crate::secret::explain_mismatch;

/// Why a body cannot be read.
///
/// Passed up from a handler with `?`, it parks the work, or puts it off until a newer build runs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// A newer build wrote the body.
    #[error("`{name}` is of version {found}, and this build knows {known}")]
    NewerVersion {
        /// The event's or entity's name.
        name: String,
        /// The version of the body.
        found: u32,
        /// The version of this build's type.
        known: u32,
    },
    /// The body does not fit the type. Serde's own error is not kept, since it may quote a secret.
    #[error("`{name}` cannot be read: {problem}")]
    Unreadable {
        /// The event's or entity's name.
        name: String,
        /// What does not fit, and where.
        problem: String,
    },
    /// The type's `upcast` function failed.
    #[error("{0}")]
    Upcast(#[source] UpcastError),
}

/// Reads an event, after bringing its body up to date.
pub fn decode<E: Event>(payload: &Payload) -> Result<E, DecodeError> {
    let body = upcast(
        E::NAME,
        payload.body.clone(),
        payload.version,
        E::VERSION,
        E::UPCAST,
    )?;
    body.parse().map_err(|error| {
        let has_secrets = payload.has_secrets() || E::FIELDS.contains('!');
        unreadable::<E>(E::NAME, &body, &error, has_secrets)
    })
}

/// The error for a body that is no `T`. `has_secrets` says that the body is known to have secret
/// fields.
pub fn unreadable<T: DeserializeOwned>(
    name: &str,
    body: &Json,
    error: &serde_json::Error,
    has_secrets: bool,
) -> DecodeError {
    DecodeError::Unreadable {
        name: name.into(),
        problem: explain_mismatch::<T>(body, error, has_secrets),
    }
}

/// Brings a body of the version `found` into the shape of the version `known`.
pub fn upcast(
    name: &str,
    body: Json,
    found: u32,
    known: u32,
    upcast: Option<Upcast>,
) -> Result<Json, DecodeError> {
    if found == known {
        return Ok(body);
    }
    if found > known {
        let name = name.into();
        return Err(DecodeError::NewerVersion { name, found, known });
    }
    let Some(upcast) = upcast else {
        return Ok(body);
    };

    let mut value = body
        .parse()
        .map_err(|error| unreadable::<Value>(name, &body, &error, false))?;
    for version in found..known {
        upcast(version, &mut value).map_err(DecodeError::Upcast)?;
    }
    Json::of(&value).map_err(|error| DecodeError::Upcast(error.into()))
}
