//! Loses a service's store or takes it back in time, and watches its commits until it has recovered.

use std::collections::BTreeSet;
use std::sync::Weak;

use parking_lot::Mutex;
use pavane_protocol::{Name, Version};

use super::cluster::Cluster;
use super::member::Member;
use crate::record::key::Key;
use crate::record::{self, Row};
use crate::store::Record;
use crate::tasks::election::Roster;
use crate::testing::memory_store::Tables;

pub(crate) struct Recovery {
    service: Name,
    cluster: Weak<Cluster>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How often the store has been lost.
    losses: u64,
    rebuild: Option<Rebuild>,
    failover: Option<Failover>,
}

/// Lasts until the store has caught up with its journal.
struct Rebuild {
    /// What the store must hold by then. `None` if the one that was lost may have been behind its journal.
    expected: Option<Tables>,
    /// The version of its identity record, which it saves once it has caught up and before its first turn.
    identity: Option<Version>,
}

/// Lasts until the store has been compared with its journal in the new epoch.
struct Failover {
    epoch: i64,
    /// The version of the auditor's record, which must not change until then.
    audit: Option<Version>,
}

/// A copy of a service's store.
pub(super) struct Backup {
    tables: Tables,
    losses: u64,
}

impl Member {
    pub(super) fn back_up(&self) -> Backup {
        Backup {
            tables: self.disk.tables.lock().clone(),
            losses: self.recovery.state.lock().losses,
        }
    }

    /// Returns what the backup replaces. It does nothing if the store has been lost since, because the one that was
    /// rebuilt has taken the service over.
    pub(super) fn put_back(&self, backup: Backup) -> Option<Tables> {
        let mut state = self.recovery.state.lock();
        if backup.losses != state.losses {
            return None;
        }
        state.failover = None;
        Some(self.disk.replace(backup.tables))
    }

    pub(super) fn fail_over_to(&self, standby: Backup) {
        let audit = version_of(&standby.tables, &audit_key());
        if self.put_back(standby).is_some() {
            let epoch = self.disk.begin_epoch();
            self.recovery.state.lock().failover = Some(Failover { epoch, audit });
        }
    }

    /// Puts a backup in place of a store that is at rest, and requires it to catch up to the same records.
    pub(super) fn restore(&self, backup: Backup) {
        self.kill();
        let identity = version_of(&backup.tables, &super::stored_keys::identity());
        if let Some(lost) = self.put_back(backup).filter(|_| !self.is_passive()) {
            self.recovery.state.lock().rebuild = Some(Rebuild {
                expected: Some(lost),
                identity,
            });
        }
    }

    /// `is_current` says that the store holds all that its journal does.
    pub(super) fn lose_store(&self, is_current: bool) {
        self.kill();
        let lost = self.disk.replace(Tables::default());
        self.disk.begin_epoch();
        let mut state = self.recovery.state.lock();
        state.losses += 1;
        state.failover = None;
        if !self.is_passive() {
            let expected = state
                .rebuild
                .take()
                .map_or(is_current.then_some(lost), |unfinished| unfinished.expected);
            state.rebuild = Some(Rebuild {
                expected,
                identity: None,
            });
        }
    }
}

impl Recovery {
    pub fn new(service: Name, cluster: Weak<Cluster>) -> Self {
        Self {
            service,
            cluster,
            state: Mutex::default(),
        }
    }

    pub fn is_rebuilding(&self) -> bool {
        self.state.lock().rebuild.is_some()
    }

    /// Looks at the store after a commit.
    pub fn observe(&self, tables: &Tables) {
        let mut state = self.state.lock();
        let rebuilt = state.rebuild.take_if(|rebuild| {
            version_of(tables, &super::stored_keys::identity()) != rebuild.identity
        });
        if let Some(difference) =
            rebuilt.and_then(|rebuilt| first_difference(&rebuilt.expected?, tables))
        {
            self.fail(format!(
                "P8: the rebuilt store of {} is not the lost one: {difference}",
                self.service
            ));
        }
        state
            .failover
            .take_if(|failover| verified_epoch(tables) == Some(failover.epoch));
        if state
            .failover
            .take_if(|failover| version_of(tables, &audit_key()) != failover.audit)
            .is_some()
        {
            self.fail(format!(
                "P8: the auditor of {} saved its position in a store that had gone back",
                self.service
            ));
        }
    }

    fn fail(&self, failure: String) {
        if let Some(cluster) = self.cluster.upgrade() {
            cluster.fail(failure);
        }
    }
}

fn audit_key() -> Key {
    crate::record::RecordKey::<()>::local("audit").untyped()
}

fn version_of(tables: &Tables, key: &Key) -> Option<Version> {
    tables.records.get(key).map(|record| record.version)
}

fn verified_epoch(tables: &Tables) -> Option<i64> {
    let roster = tables.records.get(&Roster::key())?;
    record::decode::<Roster>(&roster.key, &roster.value)
        .ok()?
        .verified
}

fn first_difference(lost: &Tables, rebuilt: &Tables) -> Option<String> {
    // A commit that was not marked as sent may or may not have reached the journal.
    let mut uncertain = BTreeSet::new();
    for row in lost.unsent_rows() {
        let row: Row =
            record::unpack(row.id, &row.body).expect("a store in memory is never damaged");
        uncertain.extend(row.writes.into_iter().map(|write| write.key));
        uncertain.extend(row.deletes.into_iter().map(|(key, _)| key));
    }
    let differs = |key: &&Key| {
        key.is_journalled()
            && !uncertain.contains(key)
            && lost.records.get(key) != rebuilt.records.get(key)
    };
    let key = lost
        .records
        .keys()
        .chain(rebuilt.records.keys())
        .find(differs)?;
    Some(format!(
        "{key:?} was {}, and is {}",
        describe(lost.records.get(key)),
        describe(rebuilt.records.get(key))
    ))
}

fn describe(record: Option<&Record>) -> String {
    record.map_or("absent".into(), |record| {
        format!("at version {}", record.version)
    })
}
