//! The URL path of a saga, which is the same in the tracker and the gateway.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// Escapes any text for use as one segment of a path, or as one value of a query.
pub fn escaped(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, ESCAPED)
}

/// The path of one saga.
pub fn saga_path(kind: &str, id: &str) -> String {
    format!("/sagas/{}/{}", escaped(kind), escaped(id))
}
