//! An entity as it is stored: four bytes of version, its JSON, and a checksum of both.
//!
//! The checksum is written as JSON whitespace, two bits to a character, so a build that knows
//! nothing of it still reads the value. Such a build writes no whitespace there, and its values are
//! read unchecked.

use bytes::{BufMut, Bytes};
use pavane_events::__runtime::{unreadable, upcast};
use pavane_events::dynamic::DecodeError;
use pavane_protocol::{Json, JsonTree};
use serde_ignored::Path;
use serde_json::error::Category;

use crate::model::error::{Error, ErrorKind};
use crate::model::event::Entity;

/// An entity is read and written whole in each turn that touches it, so a larger one should be
/// split.
const MAX_ENTITY_BYTES: usize = 4 << 20;
const VERSION_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 16;
const WHITESPACE: [u8; 4] = *b" \t\n\r";

/// Why an entity cannot be read or written.
#[derive(Debug)]
pub(crate) enum EntityError {
    /// The value is damaged or too large, or would not read back the same.
    Refused(Error),
    /// The stored value does not fit this build's type.
    Undecodable(DecodeError),
    /// Writing it would lose fields that a newer build has added.
    WouldDropFields { entity: &'static str },
}

impl From<Error> for EntityError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<DecodeError> for EntityError {
    fn from(error: DecodeError) -> Self {
        Self::Undecodable(error)
    }
}

/// Fields of a stored entity that its type does not have. A newer build may have added them, so
/// they are written back.
#[derive(Debug, Default)]
pub(crate) struct UnknownFields {
    /// Each field's value, with the keys that lead to it.
    fields: Vec<(Vec<String>, JsonTree)>,
    /// Some unknown field lies in a list. It cannot be put back, since the handler may have moved
    /// the list's items.
    in_list: bool,
}

impl UnknownFields {
    /// Takes the fields at these paths from the stored JSON.
    fn take_from(&mut self, json: &Json, paths: Vec<Vec<String>>) -> serde_json::Result<()> {
        let whole = JsonTree::parse(json)?;
        for path in paths {
            match path.iter().try_fold(&whole, |value, key| value.get(key)) {
                Some(value) => self.fields.push((path, value.clone())),
                None => self.in_list = true,
            }
        }
        Ok(())
    }

    /// Puts each field back into the new JSON, unless the object that held it is gone.
    fn add_to(&self, json: &Json) -> serde_json::Result<Json> {
        let mut whole = JsonTree::parse(json)?;
        for (path, value) in &self.fields {
            let Some((name, parents)) = path.split_last() else {
                continue;
            };
            let parent = parents
                .iter()
                .try_fold(&mut whole, |value, key| value.get_mut(key));
            if let Some(JsonTree::Object(parent)) = parent {
                parent.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        Ok(whole.to_json())
    }
}

fn checksum(content: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let hash = xxhash_rust::xxh3::xxh3_64(content);
    std::array::from_fn(|index| WHITESPACE[(hash >> (2 * index)) as usize % WHITESPACE.len()])
}

/// The version and the JSON, without the checksum. Two stored values are the same entity if these
/// are the same.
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

fn damaged<T: Entity>(key: &str) -> Error {
    let problem = format!(
        "the stored `{}` {key:?} is damaged. Check the database's disk. Then write the right value \
         with `Service::repair`, or put back a backup of the store from before the damage, which \
         the journal brings up to date",
        T::NAME
    );
    Error::new(ErrorKind::Damaged, problem)
}

/// Reads a stored entity. `key` is for error messages.
pub(crate) fn decode<T: Entity>(
    key: &str,
    stored: &Bytes,
) -> Result<(T, UnknownFields), EntityError> {
    let (version, json) = verified(stored).ok_or_else(|| damaged::<T>(key))?;
    let body = upcast(T::NAME, json, version, T::VERSION, T::UPCAST)?;

    let mut unknown = UnknownFields::default();
    let mut paths = Vec::new();
    let parsed = parse_noting_unknown(&body, |path| match keys_to(&path) {
        Some(keys) => paths.push(keys),
        None => unknown.in_list = true,
    });
    let entity = match parsed {
        Ok(entity) => entity,
        // Pavane stores nothing but JSON, so this is damage even where no checksum says so.
        Err(error) if error.classify() != Category::Data && body.parse::<Json>().is_err() => {
            return Err(damaged::<T>(key).into());
        }
        Err(error) => return Err(unreadable::<T>(T::NAME, &body, &error, false).into()),
    };

    if version < T::VERSION {
        // Fields that a later version lacks were dropped on purpose.
        return Ok((entity, UnknownFields::default()));
    }
    if !paths.is_empty() {
        let taken = unknown.take_from(&body, paths);
        taken.map_err(|error| unreadable::<T>(T::NAME, &body, &error, false))?;
    }
    Ok((entity, unknown))
}

/// Parses the JSON, and calls `note` with the path of each field that `T` does not have.
fn parse_noting_unknown<T: Entity>(
    json: &Json,
    note: impl FnMut(Path<'_>),
) -> serde_json::Result<T> {
    let mut reader = serde_json::Deserializer::from_slice(&json.0);
    let entity = serde_ignored::deserialize(&mut reader, note)?;
    reader.end()?;
    Ok(entity)
}

/// The keys of the objects that lead to a field, or `None` if anything else is on the way.
fn keys_to(path: &Path<'_>) -> Option<Vec<String>> {
    match path {
        Path::Root => Some(Vec::new()),
        Path::Map { parent, key } => {
            let mut keys = keys_to(parent)?;
            keys.push(key.clone());
            Some(keys)
        }
        Path::Some { parent } | Path::NewtypeStruct { parent } => keys_to(parent),
        Path::Seq { .. } | Path::NewtypeVariant { .. } => None,
    }
}

/// The bytes to store for an entity, with the unknown fields that it had when it was read.
pub(crate) fn encode<T: Entity>(entity: &T, unknown: &UnknownFields) -> Result<Bytes, EntityError> {
    if unknown.in_list {
        return Err(EntityError::WouldDropFields { entity: T::NAME });
    }
    let (mut json, _secrets) = super::write(T::NAME, entity)?;
    if !unknown.fields.is_empty() {
        let with_unknown = unknown.add_to(&json);
        json = with_unknown.map_err(|error| super::unwritable(T::NAME, error))?;
    }

    let bytes = VERSION_BYTES + json.0.len();
    if bytes > MAX_ENTITY_BYTES {
        return Err(EntityError::Refused(Error::TooLarge {
            name: T::NAME.into(),
            bytes,
            limit: MAX_ENTITY_BYTES,
        }));
    }

    let mut stored = Vec::with_capacity(bytes + CHECKSUM_BYTES);
    stored.put_u32_le(T::VERSION);
    stored.put_slice(&json.0);
    stored.extend(checksum(&stored));
    Ok(stored.into())
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Debug, PartialEq, pavane_events::Entity, Serialize, Deserialize)]
    #[entity("account")]
    struct Account {
        cents: u64,
    }

    fn stored() -> Bytes {
        encode(&Account { cents: 1250 }, &UnknownFields::default()).unwrap()
    }

    fn read(stored: &[u8]) -> Result<Account, Error> {
        match decode("ann", &Bytes::copy_from_slice(stored)) {
            Ok((account, _unknown)) => Ok(account),
            Err(EntityError::Refused(error)) => Err(error),
            Err(other) => panic!("{other:?}"),
        }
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
