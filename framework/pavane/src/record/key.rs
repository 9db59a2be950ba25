//! The keys of a store's records. The first byte tells what a record is.

use pavane_protocol::{EventId, MAX_ID_BYTES, Name, RunId, SagaRef, check_id};

use smallvec::SmallVec;

use crate::Error;
pub use crate::store::Key;
use pavane_protocol::handler_name;

/// The view and generation that an entity belongs to, if any.
pub(crate) type Scope = Option<(Name, u32)>;

/// Starts a key made by [`partner`](crate::partner). No id that people write starts with a control character.
const PAIR: char = '\u{1f}';

/// Starts the stored name of a view that keeps SQL tables. Its records must stay in step with those tables, so they
/// come back from a backup or not at all.
pub(crate) const UNJOURNALLED: char = '~';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Tag {
    /// The first answer to a request.
    Answer = b'a',
    Entity = b'e',
    /// A reaction to an event. Once it is done, the empty record is the inbox mark.
    Inbox = b'i',
    /// What concerns only this copy of the store. It is not journalled.
    Local = b'l',
    Meta = b'm',
    /// Marks a saga that has been open for a while.
    Open = b'n',
    /// A saga, at its owner.
    Owner = b'o',
    /// Marks parked work.
    Parked = b'p',
    /// A run whose id now belongs to a later run.
    Retired = b'r',
    /// A step or guest.
    Step = b's',
    Timer = b't',
    /// A view's entities and marks.
    View = b'v',
}

impl Key {
    /// Names hold no NUL, so one ends them unambiguously.
    pub(crate) fn new(tag: Tag, parts: &[&[u8]]) -> Self {
        let mut bytes =
            SmallVec::with_capacity(1 + parts.iter().map(|part| part.len()).sum::<usize>());
        bytes.push(tag as u8);
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Self(bytes)
    }

    pub(crate) fn is(&self, tag: Tag) -> bool {
        self.0.first() == Some(&(tag as u8))
    }

    /// `None` for a kind of record that this release does not know.
    pub(crate) fn tag(&self) -> Option<Tag> {
        use Tag::*;
        let all = [
            Answer, Entity, Inbox, Local, Meta, Open, Owner, Parked, Retired, Step, Timer, View,
        ];
        all.into_iter().find(|&tag| self.is(tag))
    }

    /// Whether one transaction may create and delete this record while another one takes it for absent. Other kinds of
    /// record stay for the horizon, or have one writer.
    pub(crate) fn may_come_and_go(&self) -> bool {
        self.is(Tag::Entity) || self.is(Tag::Timer) || self.is(Tag::Local)
    }

    /// Records are locked in this order, which is the one in which most turns come to need them.
    pub(crate) fn lock_order(&self) -> (u8, &[u8]) {
        let rank = if self.is(Tag::Entity) || self.is(Tag::View) {
            2
        } else {
            u8::from(self.is(Tag::Local))
        };
        (rank, &self.0)
    }

    /// Whether its record's version is the id of the log row that wrote it.
    pub(crate) fn takes_row_id(&self) -> bool {
        self.is(Tag::Owner) || self.is(Tag::Local)
    }

    pub(crate) fn is_journalled(&self) -> bool {
        !self.is(Tag::Local) && !self.0.starts_with(&[Tag::View as u8, UNJOURNALLED as u8])
    }

    pub(crate) fn entity(scope: &Scope, entity: &str, key: &str) -> Result<Self, Error> {
        if !(key.starts_with(PAIR) && key.len() <= 2 * MAX_ID_BYTES + 5) {
            check_id(key).map_err(|error| {
                Error::Invalid(format!("the key of a {entity} is wrong: {error}"))
            })?;
        }
        Ok(Self::entities(scope, entity, key))
    }

    /// The prefix of the entities whose keys start with `prefix`.
    pub(crate) fn entities(scope: &Scope, entity: &str, prefix: &str) -> Self {
        let (entity, prefix) = (entity.as_bytes(), prefix.as_bytes());
        match scope {
            None => Self::new(Tag::Entity, &[entity, b"\0", prefix]),
            Some((view, generation)) => {
                Self::in_view(view, *generation, &[b"e", entity, b"\0", prefix].concat())
            }
        }
    }

    pub(crate) fn pair_prefix(key: &str) -> String {
        format!("{PAIR}{}:", key.len())
    }

    pub(crate) fn in_view(view: &str, generation: u32, rest: &[u8]) -> Self {
        Self::new(
            Tag::View,
            &[view.as_bytes(), b"\0", &generation.to_be_bytes(), rest],
        )
    }

    /// Events minted within the same 16 ms share a record of a view's marks.
    pub(crate) fn view_marks(view: &str, generation: u32, event: EventId) -> Self {
        Self::in_view(
            view,
            generation,
            &[b"m", &(event.0.as_u128() >> 84).to_be_bytes()[10..]].concat(),
        )
    }

    pub(crate) fn view_state(view: &str) -> Self {
        Self::new(Tag::View, &[view.as_bytes(), b"\x01"])
    }

    pub(crate) fn owner(kind: &str, id: &str) -> Self {
        Self::new(Tag::Owner, &[kind.as_bytes(), b"\0", id.as_bytes()])
    }

    /// Run ids rise with time, so new steps are written side by side.
    pub(crate) fn step(run: RunId, handler: &str) -> Self {
        Self::new(Tag::Step, &[run.0.as_bytes(), handler.as_bytes()])
    }

    pub(crate) fn first_step(saga: &SagaRef) -> Self {
        Self::step(
            saga.run,
            &handler_name::step(&saga.kind, &saga.plan.step(0).name),
        )
    }

    pub(crate) fn inbox(event: EventId, handler: &str) -> Self {
        Self::new(Tag::Inbox, &[event.0.as_bytes(), handler.as_bytes()])
    }

    pub(crate) fn timer(event: &str, key: &str) -> Self {
        Self::new(Tag::Timer, &[event.as_bytes(), b"\0", key.as_bytes()])
    }

    pub(crate) fn of_run(tag: Tag, run: RunId) -> Self {
        Self::new(tag, &[run.0.as_bytes()])
    }

    pub(crate) fn local(name: &str) -> Self {
        Self::new(Tag::Local, &[name.as_bytes()])
    }

    pub(crate) fn all(tag: Tag) -> Self {
        Self::new(tag, &[])
    }
}
