//! The escaping of a CloudEvents attribute in a header.

use std::borrow::Cow;
use std::str::Utf8Error;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// These are escaped, along with everything outside ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// Percent-encodes an attribute's value for a header.
pub fn encode_attribute(value: &str) -> Cow<'_, str> {
    utf8_percent_encode(value, ESCAPED).into()
}

/// Reads an attribute's value from a header, in which it may also stand in double quotes.
pub fn decode_attribute(value: &str) -> Result<Cow<'_, str>, Utf8Error> {
    let value = value.trim_ascii();
    if let Some(unquoted) = unquote(value) {
        let decoded = percent_decode_str(&unquoted).decode_utf8()?;
        return Ok(Cow::Owned(decoded.into_owned()));
    }
    // Most values have no escapes, and need not be validated as UTF-8 again.
    if !value.contains('%') {
        return Ok(Cow::Borrowed(value));
    }
    percent_decode_str(value).decode_utf8()
}

/// The content of a value in double quotes, in which a backslash escapes the next character.
fn unquote(value: &str) -> Option<String> {
    let mut chars = value.strip_prefix('"')?.strip_suffix('"')?.chars();
    let mut content = String::new();
    while let Some(char) = chars.next() {
        if char != '\\' {
            content.push(char);
        } else if let Some(escaped) = chars.next() {
            content.push(escaped);
        }
    }
    Some(content)
}
