//! The stored list of a service's replicas, and the rules by which a leader is chosen from it.

use std::time::Duration;

use pavane_protocol::stored::{DecodeError, FieldReader, FieldWriter, Layout};
use pavane_protocol::{Name, Timestamp};
use serde::{Deserialize, Serialize};

use crate::handles::database::Database;
use crate::handles::membership::LEASE;
use crate::record::RecordKey;

use crate::store::StoreResult;

/// An entry that lasts this much longer was written while the store's clock was ahead.
const IMPLAUSIBLE_LEASE: Duration = Duration::from_secs(120);
/// Two deaths this close together look like a crash loop.
const CRASH_LOOP: Duration = Duration::from_secs(600);

/// The replicas that share a store, and which of them leads.
#[derive(Clone, Debug, Default)]
pub(crate) struct Roster {
    pub replicas: Vec<Member>,
    pub leader: Option<Name>,
    /// The epoch in which the store was found to match its journal.
    pub verified: Option<i64>,
    /// The watermark of an older release, which kept it here and not in the journal. It no longer
    /// rises.
    pub(super) watermark: Timestamp,
    /// When the last two replicas were found to have gone without leaving, the earlier one first.
    deaths: [Timestamp; 2],
    /// The leader cannot publish, so any replica that can should take over.
    pub wants_relief: bool,
}

/// One replica's entry in the roster. Its layout is frozen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: Name,
    pub build: u64,
    pub started: Timestamp,
    /// When the entry expires unless it is renewed.
    until: Timestamp,
}

/// What a heartbeat is sent for. All but [`Intent::Leave`] also renew the sender's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    /// A starting replica lists itself, so that the others can see it. It does not take the lease.
    Register,
    /// It joins a ready replica that has the same store, so the store stays verified.
    JoinVerified,
    /// It joins, but no ready replica confirms the store, so the store has to be compared with its
    /// journal.
    JoinUnverified,
    /// As `JoinUnverified`, but no replica is running at all, so the other entries are removed.
    JoinAlone,
    /// The regular heartbeat.
    Renew,
    /// The leader has found that the store matches its journal in this epoch. With `None` it has
    /// found that the store does not, and no replica may run a turn.
    SetVerified(Option<i64>),
    /// The replica is stopping. It removes its entry, and gives up the lease.
    Leave,
}

/// The replica that sends a heartbeat.
pub(super) struct Sender<'a> {
    pub id: &'a Name,
    pub build: u64,
    /// Its own attempts to publish keep failing.
    pub has_stalled: bool,
    /// It is connected to the broker, and has not failed to publish lately.
    pub can_publish: bool,
}

/// What a heartbeat does about the lease.
#[derive(Debug, PartialEq, Eq)]
enum LeaseChange {
    /// The present leader stays.
    Keep,
    /// The sender becomes the leader.
    Take,
    /// Nobody leads until a more suitable replica sends a heartbeat.
    Vacate,
}

impl Member {
    pub(super) fn last_heartbeat(&self) -> Timestamp {
        self.until - LEASE
    }

    fn is_alive(&self, now: Timestamp) -> bool {
        self.until > now && self.until.since(now) < IMPLAUSIBLE_LEASE
    }
}

impl Roster {
    pub fn key() -> RecordKey<Self> {
        RecordKey::local("roster")
    }

    /// Reads the roster without locking it, whether or not the store is verified.
    pub async fn read(database: &Database) -> StoreResult<Self> {
        let roster = database.read(&Self::key()).await?;
        Ok(roster.unwrap_or_default())
    }

    pub fn member(&self, id: &Name) -> Option<&Member> {
        self.replicas.iter().find(|member| member.id == *id)
    }

    pub fn is_led_by(&self, id: &Name) -> bool {
        self.leader.as_ref() == Some(id)
    }

    pub fn replica_ids(&self) -> Vec<Name> {
        let ids = self.replicas.iter().map(|member| member.id.clone());
        ids.collect()
    }

    /// When the longest-running replica started.
    pub(super) fn running_since(&self) -> Timestamp {
        let starts = self.replicas.iter().map(|member| member.started);
        starts.min().unwrap_or_default()
    }

    /// If replicas have been dying one after another: when the last one was found dead.
    pub(super) fn last_crash_in_loop(&self, now: Timestamp) -> Option<Timestamp> {
        let [earlier, later] = self.deaths;
        if now.since(earlier) < CRASH_LOOP {
            Some(later)
        } else {
            None
        }
    }

    /// Makes the changes of one heartbeat.
    pub(super) fn apply(&mut self, sender: &Sender, intent: Intent, now: Timestamp) {
        self.remove_dead(sender, intent, now);
        self.renew_entry(sender, intent, now);

        // A time in the future was written while the store's clock was ahead.
        self.watermark = self.watermark.min(now);
        for death in &mut self.deaths {
            *death = now.min(*death);
        }

        match intent {
            Intent::Register => return,
            Intent::JoinUnverified | Intent::JoinAlone => self.verified = None,
            Intent::SetVerified(epoch) => self.verified = epoch,
            Intent::JoinVerified | Intent::Renew | Intent::Leave => {}
        }

        match self.lease_change(sender, intent) {
            LeaseChange::Keep => {}
            LeaseChange::Take => self.leader = Some(sender.id.clone()),
            LeaseChange::Vacate => self.leader = None,
        }
        if self.is_led_by(sender.id) {
            self.wants_relief = sender.has_stalled;
        }
    }

    fn remove_dead(&mut self, sender: &Sender, intent: Intent, now: Timestamp) {
        let listed_before = self.replicas.len();
        let is_alone = intent == Intent::JoinAlone;
        self.replicas
            .retain(|member| member.id == *sender.id || (member.is_alive(now) && !is_alone));
        if self.replicas.len() < listed_before {
            self.deaths = [self.deaths[1], now];
        }
    }

    fn renew_entry(&mut self, sender: &Sender, intent: Intent, now: Timestamp) {
        let started = match self.member(sender.id) {
            Some(member) => member.started.min(now),
            None => now,
        };
        self.replicas.retain(|member| member.id != *sender.id);
        if intent != Intent::Leave {
            self.replicas.push(Member {
                id: sender.id.clone(),
                build: sender.build,
                started,
                until: now + LEASE,
            });
        }
    }

    /// Decides who leads, once the entries are up to date.
    ///
    /// The lease goes to the build that was rolled out last, since only that build knows all the
    /// work that is waiting.
    fn lease_change(&self, sender: &Sender, intent: Intent) -> LeaseChange {
        let is_staying = intent != Intent::Leave;
        let has_newest_build = self.newest_build() == Some(sender.build);

        let live_leader = self.leader.as_ref().and_then(|id| self.member(id));
        let Some(leader) = live_leader else {
            return if has_newest_build && is_staying {
                LeaseChange::Take
            } else {
                LeaseChange::Vacate
            };
        };

        let is_upgrade = has_newest_build && leader.build != sender.build;
        if (self.wants_relief || is_upgrade) && sender.can_publish && is_staying {
            LeaseChange::Take
        } else {
            LeaseChange::Keep
        }
    }

    /// The build of the replica that started last.
    fn newest_build(&self) -> Option<u64> {
        let members = self.replicas.iter();
        let newest = members.max_by_key(|member| (member.started, &member.id))?;
        Some(newest.build)
    }
}

/// The roster's frozen layout.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Roster")]
pub(crate) struct Roster1 {
    replicas: Vec<Member>,
    leader: Option<Name>,
    verified: Option<i64>,
    watermark: Timestamp,
    deaths: [Timestamp; 2],
    #[serde(skip)]
    wants_relief: bool,
}

pavane_protocol::bodies! { Roster1 => Roster }

const WANTS_RELIEF: u8 = 2;

impl Layout for Roster {
    type Body = Roster1;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(WANTS_RELIEF, self.wants_relief.then_some(()));
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.wants_relief = fields.take::<()>(WANTS_RELIEF)?.is_some();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy)]
    struct Replica {
        id: &'static str,
        build: u64,
        has_stalled: bool,
        can_publish: bool,
    }

    const A: Replica = Replica {
        id: "a",
        build: 1,
        has_stalled: false,
        can_publish: true,
    };
    const B: Replica = Replica { id: "b", ..A };
    const NEW_BUILD: Replica = Replica {
        id: "new",
        build: 2,
        ..A
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_micros((1_000_000 + second) * 1_000_000)
    }

    fn send(roster: &mut Roster, replica: Replica, intent: Intent, second: i64) {
        let sender = Sender {
            id: &replica.id.into(),
            build: replica.build,
            has_stalled: replica.has_stalled,
            can_publish: replica.can_publish,
        };
        roster.apply(&sender, intent, at(second));
    }

    /// A verified store whose only replica, `A`, has led since second 0.
    fn led_by_a() -> Roster {
        let mut roster = Roster::default();
        send(&mut roster, A, Intent::JoinAlone, 0);
        send(&mut roster, A, Intent::SetVerified(Some(7)), 0);
        roster
    }

    #[test]
    fn a_replica_takes_a_free_lease_only_once_it_has_joined() {
        let mut roster = Roster::default();
        send(&mut roster, A, Intent::Register, 0);
        assert_eq!(roster.replica_ids(), [Name::from("a")]);
        assert_eq!(roster.leader, None);

        send(&mut roster, A, Intent::JoinUnverified, 0);
        assert_eq!(roster.leader.as_deref(), Some("a"));
    }

    #[test]
    fn a_leader_is_replaced_only_once_its_lease_has_run_out() {
        let mut roster = led_by_a();
        send(&mut roster, B, Intent::Renew, 5);
        assert_eq!(roster.leader.as_deref(), Some("a"));

        send(&mut roster, B, Intent::Renew, 6);
        assert_eq!(roster.leader.as_deref(), Some("b"));
        assert_eq!(roster.replica_ids(), [Name::from("b")]);
    }

    #[test]
    fn a_newer_build_takes_the_lease_once_it_can_publish_and_keeps_it() {
        let mut roster = led_by_a();
        let disconnected = Replica {
            can_publish: false,
            ..NEW_BUILD
        };
        send(&mut roster, disconnected, Intent::JoinVerified, 1);
        assert_eq!(roster.leader.as_deref(), Some("a"));

        send(&mut roster, NEW_BUILD, Intent::Renew, 2);
        send(&mut roster, A, Intent::Renew, 3);
        assert_eq!(roster.leader.as_deref(), Some("new"));
    }

    #[test]
    fn an_older_build_leaves_a_free_lease_to_the_newer() {
        let mut roster = led_by_a();
        send(&mut roster, B, Intent::JoinVerified, 1);
        send(&mut roster, NEW_BUILD, Intent::Register, 2);
        send(&mut roster, A, Intent::Leave, 3);
        send(&mut roster, B, Intent::Renew, 3);
        assert_eq!(roster.leader, None);
    }

    #[test]
    fn a_leader_that_cannot_publish_leads_until_it_is_relieved() {
        let mut roster = led_by_a();
        let stalled = Replica {
            has_stalled: true,
            can_publish: false,
            ..A
        };
        send(&mut roster, stalled, Intent::Renew, 1);
        assert_eq!(roster.leader.as_deref(), Some("a"));
        assert!(roster.wants_relief);

        send(&mut roster, B, Intent::Renew, 2);
        assert_eq!(roster.leader.as_deref(), Some("b"));
        assert!(!roster.wants_relief);
    }

    #[test]
    fn leaving_frees_the_lease_and_is_no_death() {
        let mut roster = led_by_a();
        send(&mut roster, A, Intent::Leave, 1);
        assert_eq!(roster.leader, None);
        assert!(roster.replicas.is_empty());
        assert_eq!(roster.deaths, [Timestamp::default(); 2]);
    }

    #[test]
    fn the_store_stays_verified_only_if_a_ready_replica_confirms_it() {
        for (intent, verified) in [
            (Intent::JoinVerified, Some(7)),
            (Intent::JoinUnverified, None),
            (Intent::JoinAlone, None),
        ] {
            let mut roster = led_by_a();
            send(&mut roster, B, intent, 1);
            assert_eq!(roster.verified, verified, "{intent:?}");
        }
    }

    #[test]
    fn a_replica_that_starts_alone_does_not_wait_for_the_old_lease() {
        let mut roster = led_by_a();
        send(&mut roster, B, Intent::JoinAlone, 1);
        assert_eq!(roster.leader.as_deref(), Some("b"));
    }

    #[test]
    fn a_lease_from_a_clock_that_was_ahead_does_not_count() {
        let mut roster = led_by_a();
        send(&mut roster, B, Intent::Renew, -3600);
        assert_eq!(roster.leader.as_deref(), Some("b"));
    }

    #[test]
    fn two_recent_deaths_are_a_crash_loop() {
        let mut roster = led_by_a();
        send(&mut roster, B, Intent::JoinAlone, 10);
        assert_eq!(roster.last_crash_in_loop(at(10)), None);

        send(&mut roster, A, Intent::JoinAlone, 20);
        assert_eq!(roster.last_crash_in_loop(at(20)), Some(at(20)));
        assert_eq!(roster.last_crash_in_loop(at(610)), None);
    }
}
