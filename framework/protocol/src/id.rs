//! Ids and names, and the rules that they follow.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Timestamp, Topic};

/// The name of a service, event, entity type, saga kind, step or handler.
pub type Name = compact_str::CompactString;

/// The longest saga id or entity key.
pub const MAX_ID_BYTES: usize = 256;
/// The longest word of a name. It keeps subjects, stream names and consumer names far below the
/// limits of NATS.
const MAX_TOKEN_BYTES: usize = 48;
/// The longest name of a user's event.
const MAX_NAME_BYTES: usize = 128;

/// Defines a newtype of [`Uuid`] that is written and parsed as a UUID.
macro_rules! uuid_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub Uuid);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.trim().parse().map(Self)
            }
        }
    };
}

uuid_id! {
    /// Identifies one event, however often it is published or delivered.
    EventId
}

uuid_id! {
    /// Identifies one run of a saga. A saga that is started again after an abort gets a new one.
    RunId
}

impl EventId {
    /// A stable UUID for an id that is not one, and that is unique only for its source.
    pub fn derived(source: &str, id: &[u8]) -> Self {
        let namespace = Uuid::new_v5(&Uuid::NAMESPACE_URL, source.as_bytes());
        Self(Uuid::new_v5(&namespace, id))
    }
}

impl RunId {
    /// The id of the child saga that a step of this run starts.
    pub fn child_id(self, step: &str) -> String {
        format!("{self}.{step}")
    }
}

/// The version of a stored record. Within one store, it rises with each write and never repeats.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Version(pub u64);

impl Version {
    /// The version for a time on the store's clock. Versions count microseconds, so that they go on
    /// rising after a restore from a backup.
    pub fn at(time: Timestamp) -> Self {
        Self(time.micros().unsigned_abs())
    }

    /// The store's time when this version was given out, or a little later.
    pub fn time(self) -> Timestamp {
        Timestamp::from_micros(self.0.cast_signed())
    }

    /// A UUIDv7 that sorts by this version.
    pub fn uuid(self, random: u64) -> Uuid {
        let millis = self.0 / 1000;
        let extra_micros = (self.0 % 1000) as u16;

        // A UUIDv7 starts with the milliseconds. The microseconds come next, to keep the order.
        let mut tail = [0; 10];
        tail[..2].copy_from_slice(&extra_micros.to_be_bytes());
        tail[2..].copy_from_slice(&random.to_be_bytes());
        uuid::Builder::from_unix_timestamp_millis(millis, &tail).into_uuid()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Why an id or a name was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdError {
    /// An id or key is empty or too long.
    #[error("an id must be 1 to {MAX_ID_BYTES} bytes long, and this one is {0}")]
    Length(usize),
    /// A single-word name has a character that a subject cannot hold.
    #[error("{0:?} must be 1 to {MAX_TOKEN_BYTES} ASCII letters, digits, `_` or `-`")]
    Token(String),
    /// An event's name is not a dotted list of words.
    #[error(
        "{0:?} must be words of ASCII letters, digits, `_` or `-`, joined by dots, in \
         {MAX_NAME_BYTES} bytes"
    )]
    Name(String),
    /// An event's name has the form that is reserved for Pavane's own events.
    #[error("{0:?} has `pavane` as its second word, which is kept for Pavane's own events")]
    Reserved(String),
}

/// Validates a saga id or an entity key.
pub fn check_id(id: &str) -> Result<(), IdError> {
    if id.is_empty() || id.len() > MAX_ID_BYTES {
        return Err(IdError::Length(id.len()));
    }
    Ok(())
}

/// Validates a name that becomes one word of a subject.
pub fn check_token(token: &str) -> Result<(), IdError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if token.is_empty() || token.len() > MAX_TOKEN_BYTES || !token.bytes().all(is_allowed) {
        return Err(IdError::Token(token.into()));
    }
    Ok(())
}

/// Validates the wire name of a user's event.
pub fn check_event_name(name: &str) -> Result<(), IdError> {
    if name.len() > MAX_NAME_BYTES || name.split('.').any(|token| check_token(token).is_err()) {
        return Err(IdError::Name(name.into()));
    }
    if Topic::of(name).is_internal() {
        return Err(IdError::Reserved(name.into()));
    }
    Ok(())
}
