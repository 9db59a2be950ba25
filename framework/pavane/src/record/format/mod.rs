//! Turns records, outbox rows and journal frames into bytes and back. [`pavane_protocol::stored`]
//! describes the format.

mod bodies;
#[cfg(test)]
pub(crate) mod pinning;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use bytes::Bytes;
pub(crate) use pavane_protocol::stored::Layout;
use pavane_protocol::stored::{self, DecodeError};
use serde::Serialize;

pub(crate) use self::bodies::Snapshot;
use crate::store::{StoreError, StoreResult};

/// LZ4 cannot shrink anything by more, so a larger claimed size is damage and must not be
/// allocated.
const MAX_COMPRESSION: usize = 255;

/// The bytes to store for a value: its body, and a trailer.
pub(crate) fn to_stored(value: &impl Layout) -> Bytes {
    stored::encode(value).into()
}

/// A body with no trailer: for hashing, for a note to other replicas, or as part of a value that
/// has one.
pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(value)
        .expect("Pavane's own types always encode")
        .into()
}

/// Reads what [`to_stored`] or [`encode`] wrote. `what` names it in an error.
pub(crate) fn decode<T: Layout>(what: impl Debug, bytes: &[u8]) -> StoreResult<T> {
    stored::decode(bytes).map_err(|error| unreadable(what, error))
}

fn unreadable(what: impl Debug, error: DecodeError) -> StoreError {
    match error {
        DecodeError::Damaged(_) => {
            let problem = format!(
                "{what:?} in the store {error}. Put back a backup, or start on an empty store to \
                 rebuild it from the journal"
            );
            StoreError::Damaged(problem.into())
        }
        DecodeError::Newer(_) => StoreError::Newer(format!("{what:?} {error}").into()),
    }
}

/// As [`to_stored`], and compressed.
pub(crate) fn pack(value: &impl Layout) -> Bytes {
    compress(&to_stored(value))
}

pub(crate) fn compress(plain: &[u8]) -> Bytes {
    lz4_flex::block::compress_prepend_size(plain).into()
}

/// Reads what [`pack`] wrote.
pub(crate) fn unpack<T: Layout>(what: impl Debug, bytes: &[u8]) -> StoreResult<T> {
    let Some(plain) = decompress(bytes) else {
        let damage = DecodeError::Damaged("it does not decompress".into());
        return Err(unreadable(what, damage));
    };
    decode(what, &plain)
}

fn decompress(bytes: &[u8]) -> Option<Vec<u8>> {
    let (size, block) = lz4_flex::block::uncompressed_size(bytes).ok()?;
    if size > bytes.len() * MAX_COMPRESSION {
        return None;
    }
    lz4_flex::block::decompress(block, size).ok()
}
