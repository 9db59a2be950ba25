//! Notices two databases that run under one service name, and stops the one that came later.
//!
//! A start refuses a second store wherever it can tell. It cannot tell a copy that is reached by
//! the same address as the original, while the original's replicas are cut off from NATS. So each
//! replica announces each of its heartbeats. A replica that keeps doing so and is not in this
//! store's roster must have another store. It is a *rival*.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pavane_protocol::{Name, Timestamp};

use super::Roster;
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::peers::{Note, Peers};
use crate::{Error, ErrorKind};

/// How often a replica has to be missing from the roster to count as a rival. A stall or a failover
/// can make a replica of this store miss it once or twice.
const MISSES_OF_A_RIVAL: u32 = 3;
/// A replica that has been silent for this many of our heartbeats is forgotten.
const CHECKS_UNTIL_FORGOTTEN: u32 = 10;

/// The replicas whose heartbeats have been heard, and that the roster has not listed since.
#[derive(Default)]
pub(crate) struct Rivals(Mutex<BTreeMap<Name, Suspect>>);

#[derive(Default)]
struct Suspect {
    /// When the longest-running replica on its store started.
    running_since: Timestamp,
    /// How often the roster has been checked since it was last heard.
    checks: u32,
    /// How often it was heard and then not found in the roster.
    misses: u32,
}

impl Rivals {
    /// Takes note of another replica's [`Note::Renewed`].
    pub fn hear(&self, replica: Name, running_since: Timestamp) {
        let mut suspects = self.0.lock();
        let suspect = suspects.entry(replica).or_default();
        suspect.running_since = running_since;
        suspect.checks = 0;
    }

    /// Checks the suspects against the replicas that the roster lists. Returns a rival whose store
    /// has been running for longer than ours, if there is one.
    fn find_older(&self, listed: &[Name], own_id: &Name, own_since: Timestamp) -> Option<Name> {
        let mut suspects = self.0.lock();
        // Whatever removed this replica from its own roster may have removed the others too, so
        // their absence says nothing.
        if !listed.contains(own_id) {
            suspects.clear();
        }
        suspects
            .retain(|id, suspect| !listed.contains(id) && suspect.checks < CHECKS_UNTIL_FORGOTTEN);

        for (id, suspect) in suspects.iter_mut() {
            suspect.checks += 1;
            if suspect.checks > 1 {
                continue;
            }
            suspect.misses += 1;
            let is_older = (suspect.running_since, id) < (own_since, own_id);
            if suspect.misses >= MISSES_OF_A_RIVAL && is_older {
                return Some(id.clone());
            }
        }
        None
    }
}

/// Follows each regular heartbeat. It stops this replica if there is an older rival, and otherwise
/// announces the heartbeat.
pub(crate) struct RivalCheck {
    pub service: Arc<ServiceDefinition>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub database: Arc<Database>,
    pub peers: Peers,
    pub rivals: Arc<Rivals>,
}

impl RivalCheck {
    /// `listed_before` are the replicas that the roster held before this heartbeat.
    pub(super) async fn run(&self, roster: &Roster, listed_before: &[Name]) {
        // A store that is not verified does no work, and may be one that has been replaced.
        let is_working = self.lifecycle.has_started()
            && self.database.verification.is_verified()
            && !self.service.is_passive;
        let replica = &self.membership.replica;
        let running_since = roster.running_since();
        let older_rival = self
            .rivals
            .find_older(listed_before, replica, running_since);
        if !is_working {
            return;
        }
        if let Some(rival) = older_rival {
            self.lifecycle.fail(self.duplicate_store(&rival));
            return;
        }

        // A replica that goes by another time than its peers is removed from the roster by them,
        // even in a store that they share. If it spoke up, they would take it for a rival.
        if self.database.store.clock().doubted(running_since).is_some() {
            return;
        }
        let note = Note::Renewed {
            replica: replica.clone(),
            running_since,
        };
        self.peers.broadcast(&note).await;
    }

    fn duplicate_store(&self, rival: &Name) -> Error {
        let message = format!(
            "`{}` was already running on another database, as {rival}, and a service has one: the \
             store at {} must be a copy, so give this replica the same database as the others, or \
             a NATS server of its own",
            self.service.name,
            self.database.store.location().address
        );
        Error::new(ErrorKind::DuplicateStore, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many heartbeats it takes a replica that started at 50 to give way to one that is heard
    /// before each of them.
    fn heartbeats_until_it_gives_way(other_started: i64, listed: &[Name]) -> Option<usize> {
        let rivals = Rivals::default();
        for heartbeat in 1..=20 {
            rivals.hear("other".into(), Timestamp::from_micros(other_started));
            let older = rivals.find_older(listed, &"own".into(), Timestamp::from_micros(50));
            if older.is_some() {
                return Some(heartbeat);
            }
        }
        None
    }

    #[test]
    fn only_the_later_of_two_stores_gives_way() {
        assert_eq!(heartbeats_until_it_gives_way(10, &["own".into()]), Some(3));
        assert_eq!(heartbeats_until_it_gives_way(90, &["own".into()]), None);
    }

    #[test]
    fn a_replica_in_the_roster_is_no_rival() {
        let listed = ["own".into(), "other".into()];
        assert_eq!(heartbeats_until_it_gives_way(10, &listed), None);
    }

    #[test]
    fn a_replica_that_was_heard_once_and_left_is_no_rival() {
        let rivals = Rivals::default();
        rivals.hear("other".into(), Timestamp::default());
        for _ in 0..20 {
            let older = rivals.find_older(&["own".into()], &"own".into(), Timestamp::MAX);
            assert_eq!(older, None);
        }
    }
}
