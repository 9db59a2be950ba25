//! The keys of a store's records. The first byte tells what kind of record a key names.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use pavane_protocol::{MAX_ID_BYTES, Name, check_id};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::Error;
pub use crate::store::Key;

/// The view and generation that an entity belongs to, if any.
pub(crate) type Scope = Option<(Name, u32)>;

/// Starts a key made by `partner`. No id that people write starts with a control character.
const PAIR: char = '\u{1f}';
/// Two ids, and the prefix that gives the length of the first.
const MAX_PAIR_BYTES: usize = 2 * MAX_ID_BYTES + 5;

/// Starts the stored name of a view that keeps SQL tables. Its records must stay in step with those
/// tables, so they come back from a backup or not at all.
pub(crate) const UNJOURNALLED: char = '~';

/// The first byte of a key. The [parent module](super) says what each kind of record holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Tag {
    Answer = b'a',
    Entity = b'e',
    Inbox = b'i',
    /// It concerns only this copy of the store, and is not journalled.
    Local = b'l',
    Meta = b'm',
    Open = b'n',
    Owner = b'o',
    Parked = b'p',
    Retired = b'r',
    Step = b's',
    Timer = b't',
    View = b'v',
}

impl Tag {
    const ALL: [Self; 12] = [
        Self::Answer,
        Self::Entity,
        Self::Inbox,
        Self::Local,
        Self::Meta,
        Self::Open,
        Self::Owner,
        Self::Parked,
        Self::Retired,
        Self::Step,
        Self::Timer,
        Self::View,
    ];
}

/// The key of a record that holds a `T`. Each record type has functions that make its keys.
pub(crate) struct RecordKey<T> {
    key: Key,
    record: PhantomData<fn() -> T>,
}

impl<T> RecordKey<T> {
    pub(super) fn new(tag: Tag, parts: &[&[u8]]) -> Self {
        Self::assume(Key::new(tag, parts))
    }

    /// The key of a single record that is not journalled.
    pub fn local(name: &str) -> Self {
        Self::new(Tag::Local, &[name.as_bytes()])
    }

    /// The key of a single record of the service.
    pub fn meta(name: &str) -> Self {
        Self::new(Tag::Meta, &[name.as_bytes()])
    }

    /// Gives a type to a key that came from the store, whose tag the caller has checked.
    pub fn assume(key: Key) -> Self {
        Self {
            key,
            record: PhantomData,
        }
    }

    /// A copy without the type, for a list of keys of several kinds.
    pub fn untyped(&self) -> Key {
        self.key.clone()
    }
}

impl Key {
    /// Names hold no NUL, so a NUL between two parts ends the first unambiguously.
    pub(crate) fn new(tag: Tag, parts: &[&[u8]]) -> Self {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut bytes = SmallVec::with_capacity(1 + length);
        bytes.push(tag as u8);
        for part in parts {
            bytes.extend_from_slice(part);
        }
        Self(bytes)
    }

    /// The prefix of all keys with this tag.
    pub(crate) fn all(tag: Tag) -> Self {
        Self::new(tag, &[])
    }

    pub(crate) fn is(&self, tag: Tag) -> bool {
        self.0.first() == Some(&(tag as u8))
    }

    /// The id of the event or run that follows the tag, in a key that has one.
    pub(crate) fn uuid(&self) -> Option<uuid::Uuid> {
        uuid::Uuid::from_slice(self.0.get(1..17)?).ok()
    }

    /// Gives `None` for a kind of record that this release does not know.
    pub(crate) fn tag(&self) -> Option<Tag> {
        Tag::ALL.into_iter().find(|&tag| self.is(tag))
    }

    /// Whether one transaction may create and delete this record while another takes it for absent.
    /// Other kinds of record stay for the horizon, or have one writer.
    pub(crate) fn may_come_and_go(&self) -> bool {
        self.is(Tag::Entity) || self.is(Tag::Timer) || self.is(Tag::Local)
    }

    /// Records are locked in this order, which is the one in which most turns come to need them.
    pub(crate) fn lock_order(&self) -> (u8, &[u8]) {
        let rank = if self.is(Tag::Entity) || self.is(Tag::View) {
            2
        } else if self.is(Tag::Local) {
            1
        } else {
            0
        };
        (rank, &self.0)
    }

    /// Whether its record's version is the id of the outbox row that wrote it.
    pub(crate) fn takes_row_id(&self) -> bool {
        self.is(Tag::Owner) || self.is(Tag::Local)
    }

    pub(crate) fn is_journalled(&self) -> bool {
        !self.is(Tag::Local) && !self.0.starts_with(&[Tag::View as u8, UNJOURNALLED as u8])
    }

    /// The key of the entity of type `entity` that the user calls `key`.
    pub(crate) fn entity(scope: &Scope, entity: &str, key: &str) -> Result<Self, Error> {
        let is_pair = key.starts_with(PAIR) && key.len() <= MAX_PAIR_BYTES;
        if !is_pair && let Err(error) = check_id(key) {
            let problem = format!("the key of a {entity} is wrong: {error}");
            return Err(Error::Invalid(problem));
        }
        Ok(Self::entities(scope, entity, key))
    }

    /// The prefix of the entities of a type whose user keys start with `prefix`.
    pub(crate) fn entities(scope: &Scope, entity: &str, prefix: &str) -> Self {
        match scope {
            None => Self::new(Tag::Entity, &[entity.as_bytes(), b"\0", prefix.as_bytes()]),
            Some((view, generation)) => {
                let rest = [b"e", entity.as_bytes(), b"\0", prefix.as_bytes()].concat();
                Self::in_view(view, *generation, &rest)
            }
        }
    }

    /// What stands before the two ids in a key made by `partner`.
    pub(crate) fn pair_prefix(key: &str) -> String {
        format!("{PAIR}{}:", key.len())
    }

    /// A key that belongs to one generation of a view.
    pub(crate) fn in_view(view: &str, generation: u32, rest: &[u8]) -> Self {
        let generation = generation.to_be_bytes();
        Self::new(Tag::View, &[view.as_bytes(), b"\0", &generation, rest])
    }
}

// These are written out, because deriving them would require the same traits of `T`.

impl<T> Deref for RecordKey<T> {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.key
    }
}

impl<T> Clone for RecordKey<T> {
    fn clone(&self) -> Self {
        Self::assume(self.key.clone())
    }
}

impl<T> fmt::Debug for RecordKey<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.fmt(formatter)
    }
}

impl<T> PartialEq for RecordKey<T> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl<T> Eq for RecordKey<T> {}

impl<T> PartialOrd for RecordKey<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for RecordKey<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key.cmp(&other.key)
    }
}

impl<T> Serialize for RecordKey<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.key.serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for RecordKey<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Key::deserialize(deserializer).map(Self::assume)
    }
}
