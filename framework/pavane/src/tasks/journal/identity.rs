//! Which store this is, and how far its journal has got.

use pavane_protocol::stored::{DecodeError, FieldReader, FieldWriter, Layout};
use pavane_protocol::{Name, Timestamp, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Error;
use crate::ErrorKind;
use crate::record::key::Key;
use crate::shared::Shared;

/// Every frame lists its writer's ancestors, and has room for this many.
const MOST_ANCESTORS: usize = 12;

#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    /// `<namespace>.<service>`.
    pub(super) owner: Name,
    pub(super) store: Uuid,
    /// The stores whose history this one continues, oldest first.
    pub(super) ancestors: Vec<Uuid>,
    /// How many frames have been written, through any losses. A gap in this count is a loss.
    pub count: u64,
    /// The stream sequence of the last frame.
    pub(super) sequence: u64,
    /// The highest row in those frames.
    pub(super) last_row: Version,
    /// Where and when the newest whole snapshot began. `None` while there is none to recover from.
    pub(super) snapshot: Option<(u64, Timestamp)>,
    /// Whether rows go into the journal whole.
    pub(super) is_whole: bool,
    /// Whether the user's own tables have ever changed along with this store.
    pub(super) has_sql: bool,
    /// It took the service over from another store on purpose, and did not merely find the journal empty.
    pub is_chosen: bool,
}

impl Identity {
    pub fn key() -> Key {
        Key::local("identity")
    }

    pub(super) fn owner_of(shared: &Shared) -> Name {
        format!(
            "{}.{}",
            shared.service.config.namespace, shared.service.name
        )
        .into()
    }

    pub(super) fn check_owner(&self, shared: &Shared) -> Result<(), Error> {
        let owner = Self::owner_of(shared);
        if self.owner != owner {
            return Err(Error::new(
                ErrorKind::UnsuitableServer,
                format!(
                    "this store belongs to `{}`, and not to `{owner}`",
                    self.owner
                ),
            ));
        }
        Ok(())
    }

    /// Takes a new id, by which every ancestor can tell that it has been replaced.
    pub(super) fn renew(&mut self, shared: &Shared, now: Timestamp, mut ancestors: Vec<Uuid>) {
        ancestors.drain(..ancestors.len().saturating_sub(MOST_ANCESTORS));
        self.store = Version::at(now).uuid(shared.random.u64());
        self.ancestors = ancestors;
    }

    /// Its ancestors, and then itself.
    pub(super) fn lineage(&self) -> Vec<Uuid> {
        self.ancestors.iter().copied().chain([self.store]).collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Identity")]
pub(crate) struct Identity1 {
    owner: Name,
    store: Uuid,
    ancestors: Vec<Uuid>,
    count: u64,
    sequence: u64,
    last_row: Version,
    snapshot: Option<(u64, Timestamp)>,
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
