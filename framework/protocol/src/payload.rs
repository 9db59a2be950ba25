//! An event's name and body, and the marks on its fields.

use serde::{Deserialize, Serialize};

use crate::{Json, Name};

const SEARCHABLE: char = '?';
const SECRET: char = '!';

/// An event's body, with what is needed to decode it.
///
/// `Debug` shows it with its secrets masked.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Payload {
    /// The event's name on the wire.
    pub name: Name,
    /// The version of the body's shape, from 1.
    pub version: u32,
    /// The body.
    pub body: Json,
    /// The marked fields, separated by commas: `?name` is searchable in the tracker, and `!name`
    /// is secret.
    #[serde(default)]
    pub fields: Name,
}

impl Payload {
    /// A body of version 1 with no marked fields.
    pub fn new(name: impl Into<Name>, body: Json) -> Self {
        Self {
            name: name.into(),
            version: 1,
            body,
            fields: Name::default(),
        }
    }

    /// Whether the field is marked searchable.
    pub fn is_searchable(&self, field: &str) -> bool {
        marked_fields(&self.fields, SEARCHABLE).any(|name| is_same_field(name, field))
    }

    /// Whether the field is marked secret.
    pub fn is_secret(&self, field: &str) -> bool {
        self.secret_fields().any(|name| is_same_field(name, field))
    }

    /// The names of the fields that are marked secret.
    pub fn secret_fields(&self) -> impl Iterator<Item = &str> {
        secret_fields(&self.fields)
    }

    /// Whether any field is marked secret.
    pub fn has_secrets(&self) -> bool {
        self.secret_fields().next().is_some()
    }

    /// Marks every field of this name as secret.
    pub fn mark_secret(&mut self, field: &str) {
        if self.is_secret(field) {
            return;
        }
        if !self.fields.is_empty() {
            self.fields.push(',');
        }
        self.fields.push(SECRET);
        self.fields.push_str(field);
    }
}

/// Whether two names of a field differ only in case and separators, which serde's `rename_all`
/// changes.
pub fn is_same_field(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars()
            .filter(|char| !matches!(char, '_' | '-'))
            .flat_map(char::to_lowercase)
    }
    letters(one).eq(letters(other))
}

/// The secret fields in a list of marks, which has the form of [`Payload::fields`].
pub(crate) fn secret_fields(marks: &str) -> impl Iterator<Item = &str> {
    marked_fields(marks, SECRET)
}

fn marked_fields(marks: &str, sign: char) -> impl Iterator<Item = &str> {
    marks
        .split(',')
        .filter_map(move |mark| mark.strip_prefix(sign))
}
