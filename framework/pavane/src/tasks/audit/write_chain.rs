//! The auditor's writes, each of which succeeds only if the store still holds the one before it.
//!
//! A round rewinds views, changes sent marks, and then saves its position. Without this check, a
//! store that lost commits in between would hold a position that relies on writes that it no longer
//! has.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::handles::database::Database;
use crate::random::Random;
use crate::record::format::Layout;
use crate::record::key::Key;
use crate::record::{RecordKey, Records};
use crate::store::{Changes, SentMark};
use crate::{Error, ErrorKind};

/// A stored number that each write checks, and then replaces with a new random one.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct WriteToken(u64);

impl WriteToken {
    fn key() -> RecordKey<Self> {
        RecordKey::local("audit-stamp")
    }
}

/// A series of writes that the store holds without a gap. After an error, open a new one.
pub(crate) struct WriteChain {
    database: Arc<Database>,
    random: Arc<Random>,
    last_token: WriteToken,
    store_epoch: Option<i64>,
}

/// The error for a store that does not hold what an auditor wrote last.
pub(super) fn position_has_changed() -> Error {
    Error::new(
        ErrorKind::StoreUnverified,
        "it has restarted, or no longer holds the position that the auditor saved last",
    )
}

impl WriteChain {
    /// Begins a chain from what the store holds now.
    pub async fn open(database: Arc<Database>, random: Arc<Random>) -> Result<Self, Error> {
        let mut session = database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        let last_token = records.fetch(&WriteToken::key()).await?.unwrap_or_default();
        Ok(Self {
            database,
            random,
            last_token,
            store_epoch: records.epoch,
        })
    }

    /// The store's epoch when the chain began. No write succeeds in another.
    pub(super) fn store_epoch(&self) -> Option<i64> {
        self.store_epoch
    }

    /// Changes one record. If `change` fails, nothing is written.
    pub(super) async fn edit<T: Default + Layout>(
        &mut self,
        key: &RecordKey<T>,
        change: impl FnOnce(&mut T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let change_record = |records: &mut Records<'_>| {
            let mut value = records.get(key)?.unwrap_or_default();
            change(&mut value)?;
            records.put(key, &value, None);
            Ok(())
        };
        self.write(vec![key.untyped()], Vec::new(), change_record)
            .await
    }

    /// Records where in the stream the events of some outbox rows lie.
    pub async fn save_sent_marks(&mut self, marks: Vec<SentMark>) -> Result<(), Error> {
        self.write(Vec::new(), marks, |_| Ok(())).await
    }

    async fn write(
        &mut self,
        mut keys: Vec<Key>,
        marks: Vec<SentMark>,
        change: impl FnOnce(&mut Records<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let token_key = WriteToken::key();
        keys.push(token_key.untyped());
        let mut session = self.database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(keys).await?;

        let stored_token = records.get(&token_key)?.unwrap_or_default();
        if stored_token != self.last_token || records.epoch != self.store_epoch {
            return Err(position_has_changed());
        }

        change(&mut records)?;
        let next_token = WriteToken(self.random.u64());
        records.put(&token_key, &next_token, None);
        let changes = Changes {
            marks,
            ..Changes::default()
        };
        self.database.commit(records, changes).await?;
        self.last_token = next_token;
        Ok(())
    }
}
