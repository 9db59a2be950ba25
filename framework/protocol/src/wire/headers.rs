//! The headers that this release knows, and how their values are found in a message.

use std::fmt::Display;

use super::{WireError, decode_attribute};

/// The version of the wire. It rises only if a reader of the version before could misread an event.
pub(super) const WIRE_VERSION: u32 = 1;

pub(super) const PAVANE_VERSION: &str = "ce-pavaneversion";
pub(super) const MUST_UNDERSTAND: &str = "ce-mustunderstand";
pub(super) const CONTENT_TYPE: &str = "ce-datacontenttype";
pub(super) const SPEC_VERSION: &str = "ce-specversion";
pub(super) const ID: &str = "ce-id";
pub(super) const SOURCE: &str = "ce-source";
pub(super) const TYPE: &str = "ce-type";
pub(super) const TIME: &str = "ce-time";
pub(super) const DATA_VERSION: &str = "ce-dataversion";
pub(super) const FIELDS: &str = "ce-fields";
pub(super) const CAUSATION_ID: &str = "ce-causationid";
pub(super) const PARTITION_KEY: &str = "ce-partitionkey";
pub(super) const ENTITY: &str = "ce-entity";
pub(super) const SUBJECT: &str = "ce-subject";
pub(super) const CORRELATION_ID: &str = "ce-correlationid";
pub(super) const SAGA: &str = "ce-saga";
pub(super) const TRACEPARENT: &str = "traceparent";
pub(super) const TRACESTATE: &str = "tracestate";
pub(super) const BAGGAGE: &str = "baggage";

const KNOWN: [&str; 19] = [
    PAVANE_VERSION,
    MUST_UNDERSTAND,
    CONTENT_TYPE,
    SPEC_VERSION,
    ID,
    SOURCE,
    TYPE,
    TIME,
    DATA_VERSION,
    FIELDS,
    CAUSATION_ID,
    PARTITION_KEY,
    ENTITY,
    SUBJECT,
    CORRELATION_ID,
    SAGA,
    TRACEPARENT,
    TRACESTATE,
    BAGGAGE,
];

/// Whether a message needs a version of the wire, or a header, that this release does not know.
pub fn needs_newer_release<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> bool {
    let mut headers = KnownHeaders::default();
    for (name, value) in pairs {
        headers.add(name, value);
    }
    headers.validate_understood().is_err()
}

/// The values of a message's known headers, in the order of [`KNOWN`].
#[derive(Default)]
pub(super) struct KnownHeaders<'a>([Option<&'a str>; KNOWN.len()]);

impl<'a> KnownHeaders<'a> {
    /// Keeps a header if it is known, whatever the case of its name. A repeat replaces the value.
    pub fn add(&mut self, name: &str, value: &'a str) {
        let position = KNOWN
            .iter()
            .position(|known| known.eq_ignore_ascii_case(name));
        if let Some(position) = position {
            self.0[position] = Some(value);
        }
    }

    /// Fails if the message has a newer version of the wire, or says that a reader must understand
    /// a header that is not known here. Any other unknown header may be ignored.
    pub fn validate_understood(&self) -> Result<(), WireError> {
        self.optional(PAVANE_VERSION, validate_wire_version)?;
        self.optional(MUST_UNDERSTAND, validate_all_known)?;
        Ok(())
    }

    /// Decodes and parses a header, if the message has it.
    pub fn optional<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, WireError> {
        let Some(raw) = self.raw(name) else {
            return Ok(None);
        };
        let text = decode_attribute(raw).map_err(|error| WireError::new(name, error))?;
        let value = parse(&text).map_err(|error| WireError::new(name, error))?;
        Ok(Some(value))
    }

    /// Decodes and parses a header that the message must have.
    pub fn required<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, WireError> {
        self.optional(name, parse)?
            .ok_or_else(|| WireError::new(name, "the header is missing"))
    }

    fn raw(&self, name: &str) -> Option<&'a str> {
        let position = KNOWN.iter().position(|known| *known == name)?;
        self.0[position]
    }
}

fn validate_wire_version(text: &str) -> Result<(), String> {
    match text.parse::<u32>() {
        Ok(version) if version <= WIRE_VERSION => Ok(()),
        _ => Err(format!(
            "it is {text:?}, and this release of Pavane knows up to {WIRE_VERSION}"
        )),
    }
}

/// `list` has the names of headers without their `ce-`, separated by commas.
fn validate_all_known(list: &str) -> Result<(), String> {
    for name in list.split(',').map(str::trim) {
        let is_known = KNOWN
            .iter()
            .any(|known| known.trim_start_matches("ce-").eq_ignore_ascii_case(name));
        if !name.is_empty() && !is_known {
            return Err(format!(
                "it names {name:?}, which this release of Pavane does not know"
            ));
        }
    }
    Ok(())
}
