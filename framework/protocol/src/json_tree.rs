//! A parsed JSON value that loses nothing.
//!
//! `serde_json::Value` would not do, because it rounds a number that does not fit 64 bits.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::Error;
use serde_json::value::RawValue;

use crate::Json;

/// The deepest nesting that `serde_json` itself accepts.
const MAX_DEPTH: usize = 127;

/// A JSON value whose strings and numbers stay as they were written. It is serialised with sorted
/// keys.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum JsonTree {
    /// An object.
    Object(BTreeMap<String, JsonTree>),
    /// An array.
    Array(Vec<JsonTree>),
    /// A string, a number, a boolean or null.
    Scalar(Box<RawValue>),
}

impl JsonTree {
    /// Parses a body.
    pub fn parse(json: &Json) -> serde_json::Result<Self> {
        Self::from_raw(json.parse()?, 0)
    }

    fn from_raw(raw: &RawValue, depth: usize) -> serde_json::Result<Self> {
        let text = raw.get();
        if !text.starts_with(['{', '[']) {
            return Ok(Self::Scalar(raw.to_owned()));
        }
        if depth == MAX_DEPTH {
            return Err(Error::custom(format_args!(
                "it is nested more than {MAX_DEPTH} deep"
            )));
        }
        if text.starts_with('[') {
            let mut items = Vec::new();
            for item in serde_json::from_str::<Vec<&RawValue>>(text)? {
                items.push(Self::from_raw(item, depth + 1)?);
            }
            return Ok(Self::Array(items));
        }
        let mut fields = BTreeMap::new();
        for (name, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text)? {
            fields.insert(name, Self::from_raw(value, depth + 1)?);
        }
        Ok(Self::Object(fields))
    }

    /// A JSON string.
    pub fn string(text: &str) -> Self {
        Self::Scalar(serde_json::value::to_raw_value(text).expect("a string is always JSON"))
    }

    /// Encodes the value again, with no spaces.
    pub fn to_json(&self) -> Json {
        Json::of(self).expect("a tree holds only JSON")
    }

    /// The content of a string, or the digits of a number.
    pub fn text(&self) -> Option<String> {
        let Self::Scalar(raw) = self else { return None };
        match raw.get() {
            "null" | "true" | "false" => None,
            quoted if quoted.starts_with('"') => serde_json::from_str(quoted).ok(),
            number => Some(number.to_owned()),
        }
    }

    /// A field of an object.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let Self::Object(fields) = self else {
            return None;
        };
        fields.get(name)
    }

    /// A field of an object, to change.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        let Self::Object(fields) = self else {
            return None;
        };
        fields.get_mut(name)
    }

    /// Calls `visit` with this value and with each one inside it, parents first.
    pub fn visit(&mut self, visit: &mut impl FnMut(&mut Self)) {
        visit(self);
        match self {
            Self::Object(fields) => {
                for value in fields.values_mut() {
                    value.visit(visit);
                }
            }
            Self::Array(items) => {
                for item in items {
                    item.visit(visit);
                }
            }
            Self::Scalar(_) => {}
        }
    }

    /// Calls `visit` with the name and value of each field at any depth, parents first.
    pub fn visit_fields(&mut self, mut visit: impl FnMut(&str, &mut Self)) {
        self.visit(&mut |value| {
            if let Self::Object(fields) = value {
                for (name, value) in fields {
                    visit(name, value);
                }
            }
        });
    }
}
