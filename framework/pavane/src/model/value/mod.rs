//! Users' values as JSON: events, entities, requests and answers.
//!
//! Not every Rust value survives JSON. NaN is written as `null`, `Some(None)` comes back as `None`,
//! and an untagged enum may come back as another variant. So [`write()`] reads back what it wrote,
//! and refuses a value that has changed.

pub mod canonical;
pub mod entity;
mod fingerprint;
pub mod request;

use std::collections::BTreeSet;

pub(crate) use pavane_events::__runtime::explain_mismatch;
use pavane_protocol::Json;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::fingerprint::Walk;
use super::error::Error;

/// Encodes a value that reads back the same. Also returns the names of the secret fields of the
/// types inside it.
///
/// `name` is what an error calls the value.
pub(crate) fn write<T: Serialize + DeserializeOwned>(
    name: &str,
    value: &T,
) -> Result<(Json, Vec<&'static str>), Error> {
    let mut walk = Walk::exact();
    let fingerprint = walk
        .fingerprint(value)
        .map_err(|error| unwritable(name, error))?;
    let json = Json::of(value).map_err(|error| unwritable(name, error))?;

    let read: T = json.parse().map_err(|error| {
        let cause = explain_mismatch::<T>(&json, &error, !walk.secrets.is_empty());
        Error::Invalid(format!(
            "`{name}` could not be read back from its own JSON: {cause}"
        ))
    })?;
    if Walk::exact().fingerprint(&read) != Ok(fingerprint) {
        check_difference(name, value, &read, &json)?;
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

/// Looks closer at a value that was read back with another fingerprint. It accepts the differences
/// that a type has on purpose, and says where any other is.
fn check_difference<T: Serialize + DeserializeOwned>(
    name: &str,
    written: &T,
    read: &T,
    json: &Json,
) -> Result<(), Error> {
    let write_only = write_only_fields::<T>(json);
    let write_only: Vec<&str> = write_only.iter().map(String::as_str).collect();
    let walk_over = |value: &T| {
        let mut walk = Walk::lenient(&write_only);
        (walk.fingerprint(value), walk.into_fields())
    };
    let (before, fields_before) = walk_over(written);
    let (after, fields_after) = walk_over(read);

    // A type that is written differently each time, such as one that encrypts itself, cannot be
    // compared.
    let (again, _) = walk_over(written);
    if before == after || before != again {
        return Ok(());
    }

    let unchanged: BTreeSet<_> = fields_after.into_iter().collect();
    let place = match fields_before
        .iter()
        .find(|field| !unchanged.contains(field))
    {
        Some((field, _)) => format!(" in `{field}`"),
        None => String::new(),
    };
    Err(Error::Invalid(format!(
        "`{name}` would be read back with another value{place}: JSON cannot tell `Some(None)` or \
         `Some(())` from `None`, nor untagged variants that look alike"
    )))
}

/// The fields that `T` writes and does not read. One with `skip_deserializing` is written for other
/// readers.
fn write_only_fields<T: DeserializeOwned>(json: &Json) -> Vec<String> {
    let mut fields = Vec::new();
    let mut reader = serde_json::Deserializer::from_slice(&json.0);
    // The caller has already read this JSON as a `T`, so only the ignored fields are of interest.
    let _: Result<T, _> = serde_ignored::deserialize(&mut reader, |path| {
        if let serde_ignored::Path::Map { key, .. } = path {
            fields.push(key);
        }
    });
    fields
}
