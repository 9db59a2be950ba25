//! Users' values as JSON: events, entities, requests and answers.
//!
//! Not every Rust value survives JSON. NaN is written as `null`, `Some(None)` comes back as `None`, and an untagged enum
//! may come back as another variant. So [`write`] reads back what it wrote, and refuses a value that has changed.

pub mod entity;
mod fingerprint;
mod json_digest;
pub mod request;

pub(crate) use pavane_events::__runtime::explain_mismatch;
use pavane_protocol::Json;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::fingerprint::Walk;
use super::error::Error;

/// Encodes a value that reads back the same. Also returns the names of the secret fields of the types inside it.
///
/// `name` is what an error calls the value.
pub(crate) fn write<T: Serialize + DeserializeOwned>(
    name: &str,
    value: &T,
) -> Result<(Json, Vec<&'static str>), Error> {
    let mut walk = Walk::exact();
    let written = walk
        .fingerprint(value)
        .map_err(|error| unwritable(name, error))?;
    let json = Json::of(value).map_err(|error| unwritable(name, error))?;
    let read: T = json.parse().map_err(|error| {
        let cause = explain_mismatch::<T>(&json, &error, !walk.secrets.is_empty());
        Error::Invalid(format!(
            "`{name}` could not be read back from its own JSON: {cause}"
        ))
    })?;
    if Walk::exact().fingerprint(&read) != Ok(written) {
        check_difference(value, &read, &json).map_err(|place| {
            let causes =
                "JSON cannot tell `Some(None)` or `Some(())` from `None`, nor untagged variants that look alike";
            Error::Invalid(format!("`{name}` would be read back with another value{place}: {causes}"))
        })?;
    }
    Ok((json, walk.secrets))
}

/// Encodes a value whose type cannot be read, and refuses at least what JSON cannot hold.
pub(crate) fn write_only(name: &str, value: &impl Serialize) -> Result<Json, Error> {
    Walk::exact()
        .fingerprint(value)
        .map_err(|error| unwritable(name, error))?;
    Json::of(value).map_err(|error| unwritable(name, error))
}

fn unwritable(name: &str, error: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("`{name}` cannot be written as JSON: {error}"))
}

/// Accepts the differences that a type has on purpose. For any other, the error says where it is.
fn check_difference<T: Serialize + DeserializeOwned>(
    written: &T,
    read: &T,
    json: &Json,
) -> Result<(), String> {
    // A field with `skip_deserializing` is written for other readers.
    let mut write_only = Vec::new();
    let note = |path: serde_ignored::Path<'_>| {
        if let serde_ignored::Path::Map { key, .. } = path {
            write_only.push(key);
        }
    };
    let _: Result<T, _> =
        serde_ignored::deserialize(&mut serde_json::Deserializer::from_slice(&json.0), note);
    let write_only: Vec<&str> = write_only.iter().map(String::as_str).collect();
    let walk_over = |value: &T| {
        let mut walk = Walk::lenient(&write_only);
        (walk.fingerprint(value), walk.into_fields())
    };
    let (before, fields_before) = walk_over(written);
    let (after, fields_after) = walk_over(read);
    // A type that is written differently each time, such as one that encrypts itself, cannot be compared.
    let is_comparable = walk_over(written).0 == before;
    if before == after || !is_comparable {
        return Ok(());
    }
    let unchanged = std::collections::BTreeSet::from_iter(fields_after);
    match fields_before
        .iter()
        .find(|field| !unchanged.contains(field))
    {
        Some((field, _)) => Err(format!(" in `{field}`")),
        None => Err(String::new()),
    }
}
