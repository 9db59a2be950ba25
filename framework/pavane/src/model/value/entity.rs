//! An entity as it is stored: four bytes of version, its JSON, and a checksum of both.
//!
//! The checksum is written as JSON whitespace, two bits to a character, so a build that knows nothing of it still reads
//! the value. Such a build writes no whitespace there, and its values are read unchecked.

use bytes::{BufMut, Bytes};
use pavane_protocol::{Json, JsonTree};
use serde_json::error::Category;

use crate::ErrorKind;
use crate::model::event::{unreadable, upcast};
use crate::{Entity, Error, Failure, Result};

/// An entity is read and written whole in each turn that touches it, so a larger one should be split.
const MAX_ENTITY_BYTES: usize = 4 << 20;
const VERSION_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 16;
const WHITESPACE: [u8; 4] = *b" \t\n\r";

/// Fields of a stored entity that its type does not have, with the keys that lead to them. A newer build may have added
/// them, so they are written back.
#[derive(Debug, Default)]
pub(crate) struct UnknownFields {
    fields: Vec<(Vec<String>, JsonTree)>,
    /// Some lie in a list, whose items the handler may have moved.
    in_list: bool,
}

fn checksum(content: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let hash = xxhash_rust::xxh3::xxh3_64(content);
    std::array::from_fn(|at| WHITESPACE[(hash >> (2 * at)) as usize % WHITESPACE.len()])
}

/// The version and the JSON, without the checksum. Two stored values are the same entity if these are the same.
pub(crate) fn content(stored: &[u8]) -> &[u8] {
    stored.trim_ascii_end()
}

/// The version and the JSON, unless they are damaged.
fn verified(stored: &Bytes) -> Option<(u32, Json)> {
    let content = content(stored);
    let trailer = &stored[content.len()..];
    if !trailer.is_empty() && trailer != checksum(content) {
        return None;
    }
    let (version, json) = content.split_first_chunk::<VERSION_BYTES>()?;
    Some((u32::from_le_bytes(*version), Json(stored.slice_ref(json))))
}

pub(crate) fn is_damaged(stored: &Bytes) -> bool {
    verified(stored).is_none()
}

fn damaged<T: Entity>(key: &str) -> Failure {
    let problem = format!(
        "the stored `{}` {key:?} is damaged. Check the database's disk. Then write the right value with \
         `Service::repair`, or put back a backup of the store from before the damage, which the journal brings up to date",
        T::NAME
    );
    Error::new(ErrorKind::Damaged, problem).into()
}

/// `key` is for error messages.
pub(crate) fn decode<T: Entity>(key: &str, stored: &Bytes) -> Result<(T, UnknownFields)> {
    let (version, json) = verified(stored).ok_or_else(|| damaged::<T>(key))?;
    let body = upcast(T::NAME, json, version, T::VERSION, T::UPCAST)?;
    let mut unknown = UnknownFields::default();
    let mut paths = Vec::new();
    let note = |path: serde_ignored::Path<'_>| match keys_to(&path) {
        Some(keys) => paths.push(keys),
        None => unknown.in_list = true,
    };
    let mut reader = serde_json::Deserializer::from_slice(&body.0);
    let entity = match serde_ignored::deserialize(&mut reader, note)
        .and_then(|entity| reader.end().map(|()| entity))
    {
        Ok(entity) => entity,
        // Pavane stores nothing but JSON, so this is damage even where no checksum says so.
        Err(error) if error.classify() != Category::Data && body.parse::<Json>().is_err() => {
            return Err(damaged::<T>(key));
        }
        Err(error) => return Err(unreadable::<T>(T::NAME, &body, &error, false)),
    };
    if version < T::VERSION {
        // Fields that a later version lacks were dropped on purpose.
        return Ok((entity, UnknownFields::default()));
    }
    if !paths.is_empty() {
        let whole = JsonTree::parse(&body)
            .map_err(|error| unreadable::<T>(T::NAME, &body, &error, false))?;
        for path in paths {
            match path.iter().try_fold(&whole, |value, key| value.get(key)) {
                Some(value) => unknown.fields.push((path, value.clone())),
                None => unknown.in_list = true,
            }
        }
    }
    Ok((entity, unknown))
}

fn keys_to(path: &serde_ignored::Path<'_>) -> Option<Vec<String>> {
    use serde_ignored::Path;
    match path {
        Path::Root => Some(Vec::new()),
        Path::Map { parent, key } => keys_to(parent).map(|keys| [keys, vec![key.clone()]].concat()),
        Path::Some { parent } | Path::NewtypeStruct { parent } => keys_to(parent),
        Path::Seq { .. } | Path::NewtypeVariant { .. } => None,
    }
}

pub(crate) fn encode<T: Entity>(entity: &T, unknown: &UnknownFields) -> Result<Bytes> {
    if unknown.in_list {
        let advice = "raise its `version` if they were removed on purpose";
        return Err(Failure::newer(format!(
            "`{}` has fields that this build would drop: {advice}",
            T::NAME
        )));
    }
    let (mut json, _) = super::write(T::NAME, entity)?;
    if !unknown.fields.is_empty() {
        json = unknown
            .add_to(&json)
            .map_err(|error| super::unwritable(T::NAME, error))?;
    }
    let bytes = VERSION_BYTES + json.0.len();
    if bytes > MAX_ENTITY_BYTES {
        return Err(Error::TooLarge {
            name: T::NAME.into(),
            bytes,
            limit: MAX_ENTITY_BYTES,
        }
        .into());
    }
    let mut stored = Vec::with_capacity(bytes + CHECKSUM_BYTES);
    stored.put_u32_le(T::VERSION);
    stored.put_slice(&json.0);
    stored.extend(checksum(&stored));
    Ok(stored.into())
}

impl UnknownFields {
    fn add_to(&self, json: &Json) -> serde_json::Result<Json> {
        let mut whole = JsonTree::parse(json)?;
        for (path, value) in &self.fields {
            if let Some((last, above)) = path.split_last()
                && let Some(JsonTree::Object(parent)) = above
                    .iter()
                    .try_fold(&mut whole, |value, key| value.get_mut(key))
            {
                parent.entry(last.clone()).or_insert_with(|| value.clone());
            }
        }
        Ok(whole.to_json())
    }
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Debug, PartialEq, crate::Entity, Serialize, Deserialize)]
    #[entity("account")]
    struct Account {
        cents: u64,
    }

    fn stored() -> Bytes {
        encode(&Account { cents: 1250 }, &UnknownFields::default()).unwrap()
    }

    fn read(stored: &[u8]) -> Result<Account, Error> {
        decode("ann", &Bytes::copy_from_slice(stored))
            .map(|(account, _)| account)
            .map_err(Failure::into_error)
    }

    #[test]
    fn the_stored_bytes_do_not_change() {
        assert_eq!(
            stored(),
            "\x01\0\0\0{\"cents\":1250}\r\r\r\t\n\t\r \r\n \n\n  \r"
        );
    }

    #[test]
    fn a_reader_that_knows_no_checksum_sees_a_version_and_json() {
        assert_eq!(
            serde_json::from_slice::<Account>(&stored()[VERSION_BYTES..]).unwrap(),
            Account { cents: 1250 }
        );
    }

    #[test]
    fn a_value_without_a_checksum_is_read_and_counts_as_the_same() {
        let unchecked = b"\x01\0\0\0{\"cents\":1250}";
        assert_eq!(read(unchecked), Ok(Account { cents: 1250 }));
        assert_eq!(content(unchecked), content(&stored()));
    }

    #[test]
    fn any_change_of_one_byte_is_noticed() {
        let sound = stored();
        for at in 0..sound.len() {
            for byte in (0..=u8::MAX).filter(|&byte| byte != sound[at]) {
                let mut changed = sound.to_vec();
                changed[at] = byte;
                assert!(
                    matches!(read(&changed), Err(Error::Damaged(_))),
                    "{changed:?}"
                );
            }
        }
    }

    #[test]
    fn a_value_that_is_cut_short_is_noticed_or_still_whole() {
        let sound = stored();
        for length in (0..sound.len()).filter(|&length| length != content(&sound).len()) {
            assert!(
                matches!(read(&sound[..length]), Err(Error::Damaged(_))),
                "{length}"
            );
        }
    }

    #[test]
    fn an_unknown_field_keeps_every_digit() {
        let json = r#"{"cents":1,"wei":123456789012345678901234567890}"#;
        let (account, unknown) =
            decode::<Account>("ann", &format!("\x01\0\0\0{json}").into()).unwrap();
        assert_eq!(
            &content(&encode(&account, &unknown).unwrap())[VERSION_BYTES..],
            json.as_bytes()
        );
    }
}
