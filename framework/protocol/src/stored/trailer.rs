//! The part of a stored value that follows its body: the format, the later fields, and a checksum
//! of it all.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{DecodeError, append};

/// The format that this release writes.
const FORMAT: u8 = 2;
const CHECKSUM_BYTES: usize = 4;

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (xxhash_rust::xxh3::xxh3_64(bytes) as u32).to_le_bytes()
}

/// Whether the bytes end in their checksum, as those of every format after the first do.
pub(super) fn has_checksum(bytes: &[u8]) -> bool {
    bytes
        .split_last_chunk()
        .is_some_and(|(checked, sum)| checksum(checked) == *sum)
}

/// Writes a trailer.
pub struct FieldWriter(Vec<u8>);

impl FieldWriter {
    pub(super) fn after(mut body: Vec<u8>) -> Self {
        body.push(FORMAT);
        Self(body)
    }

    /// Writes a field, if it has a value. Give it an odd tag if a reader must refuse the value
    /// unless it knows the field.
    pub fn put(&mut self, tag: u8, value: Option<impl Serialize>) {
        if let Some(value) = value {
            let value = append(Vec::new(), &value);
            self.0 = append(std::mem::take(&mut self.0), &(tag, value));
        }
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        let sum = checksum(&self.0);
        self.0.extend(sum);
        self.0
    }
}

/// Reads a trailer. It holds the tag and the bytes of each field that has not been taken yet.
pub struct FieldReader<'a>(Vec<(u8, &'a [u8])>);

impl<'a> FieldReader<'a> {
    /// Verifies the checksum of the `whole` value, and splits its `trailer` into fields.
    pub(super) fn new(whole: &[u8], trailer: &'a [u8]) -> Result<Self, DecodeError> {
        let damaged = || DecodeError::Damaged("its checksum does not match".into());
        let Some(([format, fields @ ..], _)) = trailer.split_last_chunk::<CHECKSUM_BYTES>() else {
            return Err(damaged());
        };
        if !has_checksum(whole) {
            return Err(damaged());
        }
        if *format != FORMAT {
            return Err(DecodeError::Newer(format!("has format {format}")));
        }

        let mut unread = fields;
        let mut found = Vec::new();
        while !unread.is_empty() {
            let (field, rest) = postcard::take_from_bytes(unread)?;
            found.push(field);
            unread = rest;
        }
        Ok(Self(found))
    }

    /// Takes the field with this tag, if there is one.
    pub fn take<T: DeserializeOwned>(&mut self, tag: u8) -> Result<Option<T>, DecodeError> {
        let Some(at) = self.0.iter().position(|&(other, _)| other == tag) else {
            return Ok(None);
        };
        let (_, bytes) = self.0.swap_remove(at);
        Ok(Some(postcard::from_bytes(bytes)?))
    }

    /// Fails if a field with an odd tag is left, since such a field must not be skipped.
    pub(super) fn finish(self) -> Result<(), DecodeError> {
        match self.0.iter().find(|(tag, _)| tag % 2 == 1) {
            Some((tag, _)) => Err(DecodeError::Newer(format!(
                "has the field {tag}, which must be understood"
            ))),
            None => Ok(()),
        }
    }
}
