//! JSON that is carried along without being parsed.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The bytes of a JSON value. Inside other JSON it is written as that value, and in a binary format
/// as bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Json(pub Bytes);

impl Json {
    /// Encodes a value.
    pub fn of(value: &impl Serialize) -> serde_json::Result<Self> {
        serde_json::to_vec(value).map(|bytes| Self(bytes.into()))
    }

    /// Decodes the value. A byte-order mark, which some editors and clients put first, is ignored.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        let bytes = self.0.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.0);
        serde_json::from_slice(bytes)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        match self.parse::<&RawValue>() {
            Ok(value) => value.serialize(serializer),
            // Another publisher may send a malformed body. It is quoted as a string, so that the
            // record or event that quotes it can still be written.
            Err(_) => serializer.serialize_str(&String::from_utf8_lossy(&self.0)),
        }
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let value = Box::<RawValue>::deserialize(deserializer)?;
            Ok(Self(Bytes::copy_from_slice(value.get().as_bytes())))
        } else {
            Bytes::deserialize(deserializer).map(Self)
        }
    }
}
