//! Tells a repeat of a saga's request from another request. A saga's record keeps only a digest of
//! its request.
//!
//! Wherever the JSON of a request is the same each time, the digest is the hash of that JSON with
//! sorted keys. Every release computes that one, so replicas of different releases agree on it.

use std::collections::{BTreeSet, VecDeque};

use pavane_protocol::{Json, Payload};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::canonical;
use super::fingerprint::Walk;
use crate::model::error::Error;
use crate::model::event::{Event, decode};

/// The search for an earlier shape of a request runs inside a turn, so its work is bounded. It
/// takes place only when a request differs from the first. This many shapes are enough to find any
/// two new fields among fifty that have their default values.
const MOST_SHAPES: usize = 1500;
const MOST_BYTES_SEARCHED: usize = 4 << 20;

/// The digests that a saga's record may hold if this request started it.
#[derive(Clone)]
pub(crate) struct Digests {
    /// What a new saga's record keeps.
    pub current: u128,
    /// What the record holds if release 0.1.0 started the saga, where that may be something else.
    first_release: Option<u128>,
    /// Looks for the digest among the shapes that the request had before fields were added to its
    /// type.
    had_earlier_shape: Option<fn(&Payload, u128) -> bool>,
}

impl Digests {
    /// For a request that Pavane itself makes once, such as a child saga's.
    pub fn of_bytes(body: &Json) -> Self {
        Self {
            current: xxh3_128(&body.0),
            first_release: None,
            had_earlier_shape: None,
        }
    }

    pub fn of_event<E: Event>(request: &E) -> Result<Self, Error> {
        let mut walk = Walk::lasting(&[]);
        let fingerprint = walk
            .fingerprint(request)
            .map_err(|error| super::unwritable(E::NAME, error))?;
        // This fails for a number that does not fit 64 bits.
        let sorted = serde_json::to_value(request).ok().map(sorted_digest);
        // A hash set is written in another order each time, so its JSON cannot be compared.
        let current = match sorted {
            Some(sorted) if !walk.has_hash_set => sorted,
            _ => fingerprint.into(),
        };
        Ok(Self {
            current,
            first_release: sorted,
            had_earlier_shape: Some(had_earlier_shape::<E>),
        })
    }

    /// For a request that has no Rust type.
    pub fn of_json(body: &Json) -> Result<Self, Error> {
        let invalid = |error| Error::Invalid(format!("the request cannot be read: {error}"));
        Ok(Self {
            current: canonical::exact_digest(body).map_err(invalid)?,
            first_release: canonical::digest_of_first_release(body),
            had_earlier_shape: None,
        })
    }

    /// Whether `request`, whose digests these are, asks for the same as the request that left
    /// `stored`.
    pub fn matches(&self, request: &Payload, stored: u128) -> bool {
        self.current == stored
            || self.first_release == Some(stored)
            || self
                .had_earlier_shape
                .is_some_and(|had_earlier_shape| had_earlier_shape(request, stored))
    }
}

fn sorted_digest(value: Value) -> u128 {
    xxh3_128(canonical::sorted(value).as_bytes())
}

/// A request whose type may have gained fields since its saga was started.
struct Request<E> {
    typed: E,
    json: Value,
}

impl<E: Event> Request<E> {
    /// Whether the request reads as the same value when these fields are missing from its JSON.
    fn is_same_without(&self, fields: &[&str]) -> bool {
        match serde_json::from_value::<E>(without(&self.json, fields)) {
            Ok(read) => fingerprint(&read, &[]) == fingerprint(&self.typed, &[]),
            Err(_) => false,
        }
    }

    /// Whether a build whose type lacked these fields would have stored this digest.
    fn has_digest_without(&self, fields: &[&str], digest: u128) -> bool {
        sorted_digest(without(&self.json, fields)) == digest
            || fingerprint(&self.typed, fields) == Some(digest)
    }
}

fn fingerprint<E: Event>(request: &E, left_out: &[&str]) -> Option<u128> {
    let fingerprint = Walk::lasting(left_out).fingerprint(request).ok()?;
    Some(fingerprint.into())
}

/// Whether leaving out some fields gives a request that has the stored digest, and that is read as
/// this same request.
fn had_earlier_shape<E: Event>(payload: &Payload, stored: u128) -> bool {
    let Ok(typed) = decode::<E>(payload) else {
        return false;
    };
    let Ok(json) = serde_json::to_value(&typed) else {
        return false;
    };
    let request = Request { typed, json };
    let most_tries = (MOST_BYTES_SEARCHED / payload.body.0.len().max(1)).clamp(16, MOST_SHAPES);

    let mut names = BTreeSet::new();
    add_field_names(&request.json, &mut names);
    let optional: Vec<&str> = names
        .into_iter()
        .take(most_tries)
        .filter(|name| request.is_same_without(&[name]))
        .collect();

    // A deploy adds few fields, so the smallest sets of fields are tried first. Each set in the
    // queue comes with the names that may still be added to it.
    let mut sets = VecDeque::from([(Vec::new(), optional.as_slice())]);
    let mut tries = 0;
    while let Some((smaller, candidates)) = sets.pop_front() {
        for (index, name) in candidates.iter().enumerate() {
            let mut left_out = smaller.clone();
            left_out.push(*name);
            if request.has_digest_without(&left_out, stored) && request.is_same_without(&left_out) {
                return true;
            }

            tries += 1;
            if tries == most_tries {
                return false;
            }
            sets.push_back((left_out, &candidates[index + 1..]));
        }
    }
    false
}

/// Adds the names of the value's fields, at any depth.
fn add_field_names<'a>(value: &'a Value, names: &mut BTreeSet<&'a str>) {
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                names.insert(name);
                add_field_names(value, names);
            }
        }
        Value::Array(items) => {
            for item in items {
                add_field_names(item, names);
            }
        }
        _ => {}
    }
}

/// The value without the fields of these names, at any depth.
fn without(value: &Value, names: &[&str]) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields
                .iter()
                .filter(|(name, _)| !names.contains(&name.as_str()));
            kept.map(|(name, value)| (name.clone(), without(value, names)))
                .collect()
        }
        Value::Array(items) => items.iter().map(|item| without(item, names)).collect(),
        scalar => scalar.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(pavane_events::Event, Serialize, Deserialize)]
    #[event("book")]
    struct Book {
        seats: HashSet<u32>,
        note: Option<String>,
        discount: f32,
    }

    #[test]
    fn a_request_has_the_digest_that_the_first_release_gave_it() {
        let request = Book {
            seats: [7].into(),
            note: None,
            discount: 0.1,
        };
        let first_release =
            xxh3_128(br#"{"discount":0.10000000149011612,"note":null,"seats":[7]}"#);
        assert_eq!(Digests::of_event(&request).unwrap().current, first_release);
    }

    #[test]
    fn the_digest_of_a_request_with_a_hash_set_does_not_change() {
        let request = Book {
            seats: (0..20).collect(),
            note: Some("aisle".into()),
            discount: 0.5,
        };
        assert_eq!(
            Digests::of_event(&request).unwrap().current,
            4774236542129381800
        );
    }
}
