//! How values are kept in stores, journals and the tracker's tables.
//!
//! A stored value is a body and a trailer:
//!
//! ```text
//! body | format (1 byte) | tag (1 byte), length, bytes | .. more fields .. | checksum (4 bytes)
//! ```
//!
//! The body is in [postcard], which stores no field names and so cannot take a new field. Its
//! layout is therefore frozen, in a struct that is separate from the live type. Whatever a type
//! gains later goes into the trailer, as a field with a tag of its own.
//!
//! A reader may meet a field that it does not know. If the tag is even, it skips the field. If the
//! tag is odd, it refuses the value as written by a newer release. A skipped field is lost when the
//! reader writes the value again, so every field needs a safe meaning for when it is absent.
//!
//! Format 1 is a body with no trailer. Its readers ignore whatever follows the body, so they can
//! run beside later releases.
//!
//! [postcard]: https://docs.rs/postcard

mod bodies;
mod trailer;

pub use bodies::{
    Cause1, EmittingEntity1, Envelope1, Owner1, Participant1, Payload1, Phase1, RawVerdict1,
    SagaRef1, Trace1,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_with::de::DeserializeAsWrap;
use serde_with::ser::SerializeAsWrap;
pub use serde_with::{As, DeserializeAs, Same, SerializeAs};
pub use trailer::{FieldReader, FieldWriter};

/// A type that can be stored.
///
/// A type that implements serde's traits is its own body, so its fields must never change.
pub trait Layout: Sized {
    /// The frozen layout of its body.
    type Body: SerializeAs<Self> + for<'de> DeserializeAs<'de, Self>;

    /// Writes the fields that are not in its body to the trailer.
    fn write_fields(&self, _fields: &mut FieldWriter) {}

    /// Reads those fields from the trailer. This is not called for a value of format 1.
    fn read_fields(&mut self, _fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        Ok(())
    }
}

impl<T: Serialize + DeserializeOwned> Layout for T {
    type Body = Same;
}

/// Why stored bytes cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The bytes are not those that were written.
    #[error("is damaged: {0}")]
    Damaged(String),
    /// The bytes are intact, but this release does not understand them.
    #[error("was written by a newer release of Pavane, and {0}")]
    Newer(String),
}

impl From<postcard::Error> for DecodeError {
    fn from(error: postcard::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// The bytes to store for a value.
pub fn encode<T: Layout>(value: &T) -> Vec<u8> {
    let body = SerializeAsWrap::<T, T::Body>::new(value);
    let bytes = append(Vec::with_capacity(512), &body);

    let mut fields = FieldWriter::after(bytes);
    value.write_fields(&mut fields);
    fields.finish()
}

/// Reads a value of any format up to this release's.
pub fn decode<T: Layout>(bytes: &[u8]) -> Result<T, DecodeError> {
    let (body, rest) = match postcard::take_from_bytes::<DeserializeAsWrap<T, T::Body>>(bytes) {
        Ok(parts) => parts,
        // The checksum shows that the bytes are intact, so it is the layout that is unknown.
        Err(_) if trailer::has_checksum(bytes) => {
            return Err(DecodeError::Newer("has another layout".into()));
        }
        Err(error) => return Err(error.into()),
    };

    let mut value = body.into_inner();
    if !rest.is_empty() {
        let mut fields = FieldReader::new(bytes, rest)?;
        value.read_fields(&mut fields)?;
        fields.finish()?;
    }
    Ok(value)
}

fn append(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("Pavane's own types always encode")
}

/// Declares, for each `Body => Live`, that `Body` is the frozen layout of `Live`.
///
/// `Body` must derive serde's traits with `remote = "Live"`. It can then be used inside [`As`], and
/// as a [`Layout::Body`].
#[macro_export]
macro_rules! bodies {
    ($($body:ty => $live:ty),* $(,)?) => {$(
        impl $crate::stored::SerializeAs<$live> for $body {
            fn serialize_as<S: ::serde::Serializer>(value: &$live, serializer: S) -> ::std::result::Result<S::Ok, S::Error> {
                <$body>::serialize(value, serializer)
            }
        }

        impl<'de> $crate::stored::DeserializeAs<'de, $live> for $body {
            fn deserialize_as<D: ::serde::Deserializer<'de>>(deserializer: D) -> ::std::result::Result<$live, D::Error> {
                <$body>::deserialize(deserializer)
            }
        }
    )*};
}

#[cfg(test)]
mod tests;
