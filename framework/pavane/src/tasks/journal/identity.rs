//! Which store this is, and how far its journal has got.

use pavane_protocol::stored::{DecodeError, FieldReader, FieldWriter, Layout};
use pavane_protocol::{Name, Timestamp, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::bus::StreamState;
use crate::definition::ServiceDefinition;
use crate::random::Random;
use crate::record::RecordKey;

use crate::{Error, ErrorKind};

/// Every frame lists its writer's ancestors, and has room for this many.
const MAX_ANCESTORS: usize = 12;

/// A store's record of who it is, and of its position in the journal.
///
/// It is saved some time after each append, so the journal may be ahead of it even when the store
/// has lost nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    /// The service that the store belongs to, as `<namespace>.<service>`.
    pub(super) owner: Name,
    /// The store's id. It changes when the store is moved, or takes over from another.
    pub(super) store: Uuid,
    /// The stores whose history this one continues, oldest first.
    pub(super) ancestors: Vec<Uuid>,
    /// How many frames have ever been written. Unlike a stream sequence it never starts again, so a
    /// gap in the frames' counts is a loss.
    pub count: u64,
    /// The stream sequence of the last frame.
    pub(super) sequence: u64,
    /// The highest outbox row in those frames.
    pub(super) last_row: Version,
    /// The newest finished snapshot. It is `None` while there is none to recover from.
    pub(super) snapshot: Option<SnapshotStart>,
    /// Whether rows go into the journal whole. With the journal switched off, only their ids do.
    pub(super) is_whole: bool,
    /// Whether the user's own tables have ever changed along with this store.
    pub(super) has_sql: bool,
    /// It took the service over from another store on purpose, and did not merely find the journal
    /// empty.
    pub is_chosen: bool,
}

/// Where and when a snapshot began. Its layout is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SnapshotStart {
    pub sequence: u64,
    pub time: Timestamp,
}

impl SnapshotStart {
    /// Whether the journal still holds this snapshot and all that follows it.
    pub fn is_intact(&self, journal: &StreamState) -> bool {
        self.sequence >= journal.first && journal.holes() == 0
    }
}

impl Identity {
    pub fn key() -> RecordKey<Self> {
        RecordKey::local("identity")
    }

    /// The identity of a store that has never run.
    pub(super) fn new(service: &ServiceDefinition, random: &Random, now: Timestamp) -> Self {
        let mut identity = Self {
            owner: owner_name(service),
            is_whole: service.config.journal,
            ..Self::default()
        };
        identity.take_new_id(random, now, Vec::new());
        identity
    }

    /// Fails if the store belongs to another service or namespace.
    pub(super) fn check_owner(&self, service: &ServiceDefinition) -> Result<(), Error> {
        let expected = owner_name(service);
        if self.owner == expected {
            return Ok(());
        }
        let message = format!(
            "this store belongs to `{}`, and not to `{expected}`",
            self.owner
        );
        Err(Error::new(ErrorKind::UnsuitableServer, message))
    }

    /// Takes a new id. When an ancestor finds that id in the journal, it knows that it has been
    /// replaced.
    pub(super) fn take_new_id(
        &mut self,
        random: &Random,
        now: Timestamp,
        mut ancestors: Vec<Uuid>,
    ) {
        let excess = ancestors.len().saturating_sub(MAX_ANCESTORS);
        ancestors.drain(..excess);
        self.store = Version::at(now).uuid(random.u64());
        self.ancestors = ancestors;
    }

    /// Its ancestors, and then itself.
    pub(super) fn lineage(&self) -> Vec<Uuid> {
        let mut lineage = self.ancestors.clone();
        lineage.push(self.store);
        lineage
    }

    /// Whether the store with this id is this one, or one whose history this one continues.
    pub(super) fn is_or_continues(&self, store: Uuid) -> bool {
        self.store == store || self.ancestors.contains(&store)
    }
}

fn owner_name(service: &ServiceDefinition) -> Name {
    format!("{}.{}", service.config.namespace, service.name).into()
}

/// The identity's frozen layout.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Identity")]
pub(crate) struct Identity1 {
    owner: Name,
    store: Uuid,
    ancestors: Vec<Uuid>,
    count: u64,
    sequence: u64,
    last_row: Version,
    snapshot: Option<SnapshotStart>,
    is_whole: bool,
    has_sql: bool,
    #[serde(skip)]
    is_chosen: bool,
}

pavane_protocol::bodies!(Identity1 => Identity);

const IS_CHOSEN: u8 = 2;

impl Layout for Identity {
    type Body = Identity1;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(IS_CHOSEN, self.is_chosen.then_some(()));
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.is_chosen = fields.take::<()>(IS_CHOSEN)?.is_some();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_id_keeps_only_the_latest_ancestors() {
        let mut identity = Identity::default();
        let ancestors = (1..=20).map(Uuid::from_u128).collect();
        identity.take_new_id(&Random::with_seed(1), Timestamp::from_micros(1), ancestors);

        assert_ne!(identity.store, Uuid::nil());
        assert!(!identity.is_or_continues(Uuid::from_u128(8)));
        assert!(identity.is_or_continues(Uuid::from_u128(9)));
        assert!(identity.is_or_continues(Uuid::from_u128(20)));
    }
}
