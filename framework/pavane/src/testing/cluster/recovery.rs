//! Loses a service's store in memory or takes it back in time, and watches its commits until it has
//! recovered.

use std::collections::BTreeSet;
use std::sync::Weak;

use parking_lot::Mutex;
use pavane_protocol::{Name, Version};

use super::{Cluster, SimulatedService};
use crate::record::key::Key;
use crate::record::{self, Row};
use crate::store::Record;
use crate::tasks::election::Roster;
use crate::testing::memory_store::Tables;
use crate::testing::stored_keys;

/// A copy of a service's store.
pub(in crate::testing) struct Backup {
    tables: Tables,
    /// How often the store had been lost when the copy was taken.
    losses: u64,
}

/// What is known of a store at the moment when it is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::testing) enum LostStore {
    /// It holds all that its journal does, so the rebuilt store must have the same records.
    Current,
    /// It may have gone back, and not have caught up with its journal yet.
    MayBeBehind,
}

impl SimulatedService {
    pub fn back_up(&self) -> Backup {
        Backup {
            tables: self.disk.tables.lock().clone(),
            losses: self.recovery.state.lock().losses,
        }
    }

    /// Puts a backup in place under the running replicas, and returns what it replaces.
    ///
    /// It does nothing if the store has been lost since the backup, because the rebuilt store has
    /// taken the service over.
    pub fn rewind_to(&self, backup: Backup) -> Option<Tables> {
        let mut state = self.recovery.state.lock();
        if backup.losses != state.losses {
            return None;
        }
        state.failover = None;
        Some(self.disk.replace(backup.tables))
    }

    /// Does the same as [`Self::rewind_to`], and begins a new epoch, by which the replicas can
    /// tell.
    pub fn fail_over_to(&self, standby: Backup) {
        let audit_version = version_of(&standby.tables, &stored_keys::audit());
        if self.rewind_to(standby).is_some() {
            self.recovery.state.lock().failover = Some(Failover {
                epoch: self.disk.begin_epoch(),
                audit_version,
            });
        }
    }

    /// Puts a backup in place of a store that is idle, and requires it to catch up to the same
    /// records.
    pub fn restore(&self, backup: Backup) {
        self.kill_replicas();
        let identity_version = version_of(&backup.tables, &stored_keys::identity());
        if let Some(replaced) = self.rewind_to(backup)
            && !self.is_passive()
        {
            self.recovery.state.lock().rebuild = Some(Rebuild {
                expected: Some(replaced),
                identity_version,
            });
        }
    }

    /// Kills the replicas, and leaves their successors an empty store.
    pub fn lose_store(&self, lost_store: LostStore) {
        self.kill_replicas();
        let lost = self.disk.replace(Tables::default());
        self.disk.begin_epoch();

        let mut state = self.recovery.state.lock();
        state.losses += 1;
        state.failover = None;
        if self.is_passive() {
            return;
        }

        let expected = match (state.rebuild.take(), lost_store) {
            (Some(unfinished), _) => unfinished.expected,
            (None, LostStore::Current) => Some(lost),
            (None, LostStore::MayBeBehind) => None,
        };
        state.rebuild = Some(Rebuild {
            expected,
            identity_version: None,
        });
    }
}

/// Watches the commits of a store that is recovering, and fails the run if the recovery goes wrong.
pub(in crate::testing) struct RecoveryMonitor {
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
    /// What the store must hold by then, if that is known.
    expected: Option<Tables>,
    /// The store saves its identity once it has caught up and before its first turn, so this
    /// version then changes.
    identity_version: Option<Version>,
}

/// Lasts until the store has been compared with its journal in the new epoch.
struct Failover {
    epoch: i64,
    /// The version of the auditor's record, which must not change until then.
    audit_version: Option<Version>,
}

impl RecoveryMonitor {
    pub(super) fn new(service: Name, cluster: Weak<Cluster>) -> Self {
        Self {
            service,
            cluster,
            state: Mutex::default(),
        }
    }

    pub fn is_rebuilding(&self) -> bool {
        self.state.lock().rebuild.is_some()
    }

    pub(super) fn after_commit(&self, tables: &Tables) {
        let mut state = self.state.lock();
        self.check_rebuild(&mut state, tables);
        self.check_failover(&mut state, tables);
    }

    fn check_rebuild(&self, state: &mut State, tables: &Tables) {
        let Some(rebuild) = &state.rebuild else {
            return;
        };
        if version_of(tables, &stored_keys::identity()) == rebuild.identity_version {
            return;
        }

        if let Some(expected) = &rebuild.expected
            && let Some(difference) = first_difference(expected, tables)
        {
            self.fail(format!(
                "P8: the rebuilt store of {} is not the lost one: {difference}",
                self.service
            ));
        }
        state.rebuild = None;
    }

    fn check_failover(&self, state: &mut State, tables: &Tables) {
        let Some(failover) = &state.failover else {
            return;
        };
        if verified_epoch(tables) == Some(failover.epoch) {
            state.failover = None;
        } else if version_of(tables, &stored_keys::audit()) != failover.audit_version {
            state.failover = None;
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

fn version_of(tables: &Tables, key: &Key) -> Option<Version> {
    tables.records.get(key).map(|record| record.version)
}

fn verified_epoch(tables: &Tables) -> Option<i64> {
    let stored = tables.records.get(&stored_keys::roster())?;
    let roster: Roster = record::decode(&stored.key, &stored.value).ok()?;
    roster.verified
}

/// Describes the first journalled record in which the rebuilt store differs from the lost one.
fn first_difference(lost: &Tables, rebuilt: &Tables) -> Option<String> {
    let uncertain = keys_in_unsent_rows(lost);
    for key in lost.records.keys().chain(rebuilt.records.keys()) {
        let before = lost.records.get(key);
        let after = rebuilt.records.get(key);
        if before != after && key.is_journalled() && !uncertain.contains(key) {
            return Some(format!(
                "{key:?} was {}, and is {}",
                describe(before),
                describe(after)
            ));
        }
    }
    None
}

/// An outbox row with no sent mark may or may not have reached the journal, so the records that it
/// changed may differ.
fn keys_in_unsent_rows(tables: &Tables) -> BTreeSet<Key> {
    let mut keys = BTreeSet::new();
    for stored in tables.unsent_rows() {
        let row: Row =
            record::unpack(stored.id, &stored.body).expect("a store in memory is never damaged");
        keys.extend(row.writes.into_iter().map(|write| write.key));
        keys.extend(row.deletes.into_iter().map(|(key, _)| key));
    }
    keys
}

fn describe(record: Option<&Record>) -> String {
    match record {
        Some(record) => format!("at version {}", record.version),
        None => "absent".into(),
    }
}
