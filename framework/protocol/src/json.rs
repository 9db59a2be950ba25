//! JSON that is carried along without being parsed.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// The bytes of a JSON value. Inside other JSON it appears as that value, and elsewhere as bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Json(pub Bytes);

impl Json {
    /// Encodes a value.
    pub fn of(value: &impl Serialize) -> serde_json::Result<Self> {
        serde_json::to_vec(value).map(|bytes| Self(bytes.into()))
    }

    /// Decodes the value. A byte-order mark, which some editors and clients put first, is ignored.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(
            self.0
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(&self.0),
        )
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if !to.is_human_readable() {
            return self.0.serialize(to);
        }
        match self.parse::<&RawValue>() {
            Ok(value) => value.serialize(to),
            // A stranger's malformed body must not make the record that quotes it unwritable.
            Err(_) => to.serialize_str(&String::from_utf8_lossy(&self.0)),
        }
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        if from.is_human_readable() {
            Box::<RawValue>::deserialize(from)
                .map(|value| Self(Bytes::copy_from_slice(value.get().as_bytes())))
        } else {
            Bytes::deserialize(from).map(Self)
        }
    }
}
