//! The key of a record, as bytes. What the bytes mean is decided in `record`.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

/// The key of a record. Keys sort by their bytes, and most are short enough to need no allocation.
#[doc(hidden)]
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) SmallVec<[u8; 48]>);

impl Key {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    /// The least key above this one.
    pub(crate) fn successor(&self) -> Self {
        let mut bytes = self.clone().0;
        bytes.push(0);
        Self(bytes)
    }

    /// The least key above all those that start with this one. For the empty key it is `[0xff]`,
    /// which is above the key of every record.
    pub(crate) fn prefix_end(&self) -> Self {
        let mut bytes = self.clone().0;
        while bytes.last() == Some(&u8::MAX) {
            bytes.pop();
        }
        match bytes.last_mut() {
            Some(last) => *last += 1,
            None => bytes.push(u8::MAX),
        }
        Self(bytes)
    }
}

// `Clone` and `Serialize` are not derived, because `SmallVec` would go byte by byte.
impl Clone for Key {
    fn clone(&self) -> Self {
        Self::of(&self.0)
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        Ok(Self::of(bytes))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_prefix_carries_past_full_bytes() {
        assert_eq!(Key::of(b"ab").prefix_end(), Key::of(b"ac"));
        assert_eq!(Key::of(b"a\xff\xff").prefix_end(), Key::of(b"b"));
        assert_eq!(Key::default().prefix_end(), Key::of(b"\xff"));
    }
}
