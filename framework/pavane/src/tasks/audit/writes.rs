//! The auditor's writes to the store, each of which counts only if the store still holds the one before it.
//!
//! A round rewinds views, marks rows, and then saves its position. A store that went back in between would hold a
//! position that speaks for writes that it has lost.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::ErrorKind;
use crate::handles::database::Database;
use crate::random::Random;
use crate::record::RecordKey;
use crate::record::Records;
use crate::record::format::Layout;
use crate::record::key::Key;
use crate::store::{Changes, SentMark};

/// A number that each write replaces with a new random one.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Stamp(u64);

impl Stamp {
    fn key() -> RecordKey<Self> {
        RecordKey::local("audit-stamp")
    }
}

/// A series of writes. After an error it is of no more use.
pub(crate) struct Writes {
    database: Arc<Database>,
    random: Arc<Random>,
    last: Stamp,
    /// The store's epoch when the series began.
    pub epoch: Option<i64>,
}

pub(super) fn position_has_changed() -> Error {
    Error::new(
        ErrorKind::StoreUnverified,
        "it has restarted, or no longer holds the position that the auditor saved last",
    )
}

impl Writes {
    /// Begins a series from what the store holds now.
    pub async fn open(database: Arc<Database>, random: Arc<Random>) -> Result<Self, Error> {
        let mut session = database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(vec![Stamp::key().untyped()]).await?;
        Ok(Self {
            database,
            random,
            last: records.get(&Stamp::key())?.unwrap_or_default(),
            epoch: records.epoch,
        })
    }

    /// Changes one record, unless `change` refuses.
    pub(super) async fn edit<T: Default + Layout>(
        &mut self,

        key: &RecordKey<T>,
        change: impl FnOnce(&mut T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let change = |records: &mut Records<'_>| {
            let mut value = records.get(key)?.unwrap_or_default();
            change(&mut value)?;
            records.put(key, &value, None);
            Ok(())
        };
        self.write(vec![key.untyped()], Vec::new(), change).await
    }

    /// Records where in the stream the events of some rows lie.
    pub async fn mark(&mut self, marks: Vec<SentMark>) -> Result<(), Error> {
        self.write(Vec::new(), marks, |_| Ok(())).await
    }

    async fn write(
        &mut self,

        mut keys: Vec<Key>,
        marks: Vec<SentMark>,
        change: impl FnOnce(&mut Records<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut session = self.database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        keys.push(Stamp::key().untyped());
        records.load(keys).await?;
        let stored: Stamp = records.get(&Stamp::key())?.unwrap_or_default();
        if stored != self.last || records.epoch != self.epoch {
            return Err(position_has_changed());
        }
        change(&mut records)?;
        let next = Stamp(self.random.u64());
        records.put(&Stamp::key(), &next, None);
        let changes = Changes {
            marks,
            ..Changes::default()
        };
        self.database.commit(records, changes).await?;
        self.last = next;
        Ok(())
    }
}
