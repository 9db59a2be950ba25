//! Notices two databases that run under one name, and stops the one that came later.
//!
//! A start refuses a second store wherever it can tell. It cannot tell a copy that is reached by the same address as
//! the original, while the original's replicas are cut off from NATS. So each replica announces each renewal of its
//! place, and one that keeps renewing a place that is not in this store's roster has another store.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pavane_protocol::{Name, Timestamp};

use crate::ErrorKind;
use crate::handles::peers::Note;
use crate::shared::Shared;
use crate::tasks::election::Roster;
use crate::{Error, record};

/// A stall or a failover can make a true replica miss the roster once or twice.
const MISSES: u32 = 3;
const FORGOTTEN_AFTER: u32 = 10;

#[derive(Default)]
pub(crate) struct Rivals(Mutex<BTreeMap<Name, Heard>>);

#[derive(Default)]
struct Heard {
    /// When the longest-running replica on its store started.
    running_since: Timestamp,
    /// How often this replica has looked at the roster since it was last heard.
    looks: u32,
    misses: u32,
}

impl Rivals {
    pub fn hear(&self, replica: Name, running_since: Timestamp) {
        let mut heard = self.0.lock();
        let heard = heard.entry(replica).or_default();
        heard.running_since = running_since;
        heard.looks = 0;
    }

    /// A replica on another store that has been running since before `own`, if there is one.
    fn find_senior(&self, listed: &[Name], own: (Timestamp, &Name)) -> Option<Name> {
        let mut heard = self.0.lock();
        // Whatever struck this replica off its own roster may have struck off the others, so their absence says nothing.
        if !listed.contains(own.1) {
            heard.clear();
        }
        heard.retain(|replica, heard| !listed.contains(replica) && heard.looks < FORGOTTEN_AFTER);
        for (replica, heard) in heard.iter_mut() {
            heard.looks += 1;
            if heard.looks == 1 {
                heard.misses += 1;
                if heard.misses >= MISSES && (heard.running_since, replica) < own {
                    return Some(replica.clone());
                }
            }
        }
        None
    }
}

/// `listed` are the replicas that the roster held before this renewal.
pub(crate) async fn after_beat(shared: &Shared, roster: &Roster, listed: &[Name]) {
    // A store that is not verified does no work, and may be one that has been replaced.
    let is_running = {
        shared.lifecycle.has_started()
            && shared.database.verification.is_verified()
            && !shared.service.is_passive
    };
    let running_since = roster
        .replicas
        .iter()
        .map(|member| member.started)
        .min()
        .unwrap_or_default();
    let senior = shared
        .rivals
        .find_senior(listed, (running_since, &shared.membership.replica));
    match senior {
        _ if !is_running => {}
        Some(senior) => shared.lifecycle.fail(Error::new(ErrorKind::DuplicateStore, format!(
            "`{}` was already running on another database, as {senior}, and a service has one: the store at {} must \
             be a copy, so give this replica the same database as the others, or a NATS server of its own",
            shared.service.name,
            shared.database.store.location().address
        ))),
        // A replica that goes by another time than its peers is struck off by them, also in a store that they share.
        None if shared.database.store.clock().doubted(running_since).is_some() => {}
        None => {
            let note = Note::Renewed { replica: shared.membership.replica.clone(), running_since };
            shared.bus.broadcast(record::encode(&note)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many renewals it takes a replica that started at 50 to give way to one that is heard before each.
    fn renewals(other_started: i64, listed: &[Name]) -> Option<usize> {
        let rivals = Rivals::default();
        (1..=20).find(|_| {
            rivals.hear("other".into(), Timestamp::from_micros(other_started));
            rivals
                .find_senior(listed, (Timestamp::from_micros(50), &"own".into()))
                .is_some()
        })
    }

    #[test]
    fn only_the_later_of_two_stores_gives_way() {
        assert_eq!(
            (renewals(10, &["own".into()]), renewals(90, &["own".into()])),
            (Some(3), None)
        );
    }

    #[test]
    fn a_replica_in_the_roster_is_no_rival() {
        assert_eq!(renewals(10, &["own".into(), "other".into()]), None);
    }

    #[test]
    fn a_replica_that_was_heard_once_and_left_is_no_rival() {
        let rivals = Rivals::default();
        rivals.hear("other".into(), Timestamp::default());
        assert!((0..20).all(|_| {
            rivals
                .find_senior(&["own".into()], (Timestamp::MAX, &"own".into()))
                .is_none()
        }));
    }
}
