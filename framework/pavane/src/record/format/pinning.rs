//! Lets tests pin the bytes of stored values, so that no change of a layout goes unnoticed.

use super::{Layout, decode, to_stored};

/// `body` is what format 1 stored. It must open, and be written back as that body and a trailer
/// with no fields.
pub fn pin_body<T: Layout>(body: &str) -> T {
    let body = hex::decode(body).unwrap();
    let value: T = decode("the pinned body", &body).unwrap();
    let stored = to_stored(&value);
    assert_eq!(
        hex::encode(&stored[..stored.len() - 4]),
        hex::encode([&body[..], &[2]].concat())
    );
    value
}

pub fn assert_pinned<T: Layout>(value: &T, body: &str) {
    assert_eq!(
        hex::encode(to_stored(value)),
        hex::encode(to_stored(&pin_body::<T>(body)))
    );
}

/// The stored value must end in this trailer, and read back with its fields.
pub fn assert_trailer<T: Layout>(value: &T, body: &str, trailer: &str) {
    let stored = to_stored(value);
    assert_eq!(hex::encode(&stored), [body, trailer].concat());
    assert_eq!(
        to_stored(&decode::<T>("the value", &stored).unwrap()),
        stored
    );
}
