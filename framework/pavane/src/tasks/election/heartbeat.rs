//! Renews this replica's entry in the roster, and passes what the roster says on to the handles.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Name, Timestamp};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::clock;
use super::rivals::RivalCheck;
use super::roster::{Intent, Member, Roster, Sender};
use crate::bus::Bus;
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::handles::history::{History, Watermarks};
use crate::handles::membership::{LEASE, Membership, RosterView};
use crate::handles::peers::{Note, Peers};
use crate::handles::relay_health::RelayHealth;
use crate::record::watermark_key;
use crate::store::{StoreResult, WENT_BACK};

/// A replica that could not publish takes the lease from no other for this long. So if none of them
/// can publish, the lease seldom moves.
const STALL_PENALTY: Duration = Duration::from_secs(60);

/// Sends this replica's heartbeats. The election sends the regular ones. The start, the shutdown
/// and the comparison of the store with its journal each send their own.
pub(crate) struct Heartbeat {
    service: Arc<ServiceDefinition>,
    bus: Arc<dyn Bus>,
    peers: Peers,
    membership: Arc<Membership>,
    database: Arc<Database>,
    history: Arc<History>,
    relay_health: RelayHealth,
    rival_check: RivalCheck,
    /// It is locked for the whole of a heartbeat, or an older answer could overwrite a newer one.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When a heartbeat last found that this replica could not publish.
    last_stall: Option<Instant>,
}

/// What one heartbeat found in the store.
struct Renewal {
    /// The roster as it was committed.
    roster: Roster,
    /// The replicas that the roster listed before.
    listed_before: Vec<Name>,
    now: Timestamp,
    epoch: Option<i64>,
}

impl Heartbeat {
    pub fn new(
        service: Arc<ServiceDefinition>,
        bus: Arc<dyn Bus>,
        membership: Arc<Membership>,
        database: Arc<Database>,
        history: Arc<History>,
        relay_health: RelayHealth,
        rival_check: RivalCheck,
    ) -> Self {
        Self {
            service,
            peers: Peers::new(bus.clone()),
            bus,
            membership,
            database,
            history,
            relay_health,
            rival_check,
            state: Mutex::default(),
        }
    }

    /// Sends one heartbeat, and returns once this replica's handles show its outcome.
    pub async fn send(&self, intent: Intent) -> StoreResult<()> {
        let mut state = self.state.lock().await;
        let sent_at = Instant::now();
        let result = self.update_roster(intent, &mut state).await;
        let error = result.as_ref().err().map(|error| error.clone().into());
        self.membership.note_heartbeat(error);
        let renewal = result?;

        let has_lost_commits = renewal.epoch == Some(WENT_BACK);
        if has_lost_commits {
            self.note_lost_commits();
        }
        if intent == Intent::Register {
            return Ok(());
        }
        self.update_handles(&renewal, sent_at).await?;

        if intent == Intent::Renew && !has_lost_commits {
            self.rival_check
                .run(&renewal.roster, &renewal.listed_before)
                .await;
        } else {
            self.peers.broadcast(&Note::RosterChanged).await;
        }
        Ok(())
    }

    async fn update_roster(&self, intent: Intent, state: &mut State) -> StoreResult<Renewal> {
        let update = |roster: &mut Roster, now, epoch| {
            let listed_before = roster.replica_ids();
            let other_heartbeats = roster
                .replicas
                .iter()
                .filter(|member| member.id != self.membership.replica)
                .map(Member::last_heartbeat);
            let now = clock::follow_others(self.database.store.clock(), now, other_heartbeats);
            roster.apply(&self.sender(state), intent, now);

            // A comparison counts for nothing if the store has lost commits since it began.
            let is_void = matches!(intent, Intent::SetVerified(_))
                && self.database.verification.is_comparison_void();
            if epoch == Some(WENT_BACK) || is_void {
                roster.verified = None;
            }
            Ok(Renewal {
                roster: roster.clone(),
                listed_before,
                now,
                epoch,
            })
        };
        self.database.edit_unverified(&Roster::key(), update).await
    }

    /// Describes this replica as it is now, and remembers if it has stalled.
    fn sender(&self, state: &mut State) -> Sender<'_> {
        let has_stalled = self.relay_health.has_stalled();
        if has_stalled {
            state.last_stall = Some(Instant::now());
        }
        let has_stalled_lately = state
            .last_stall
            .is_some_and(|stall| stall.elapsed() < STALL_PENALTY);
        Sender {
            id: &self.membership.replica,
            build: self.service.build,
            has_stalled,
            can_publish: self.bus.is_connected() && !has_stalled_lately,
        }
    }

    /// The stored roster now says that the store has to be compared, so the rewind detector can
    /// start afresh.
    fn note_lost_commits(&self) {
        tracing::warn!(
            service = %self.service.name,
            "the store has lost commits, and will be compared with its journal"
        );
        self.database.verification.void_comparison();
        self.database.verification.set_epoch(None);
        self.database.store.rewind_detector().reset();
    }

    /// The verified epoch is set last, since that lets turns run, and turns need the rest.
    async fn update_handles(&self, renewal: &Renewal, sent_at: Instant) -> StoreResult<()> {
        let roster = &renewal.roster;

        // This is read after the roster, so it is as new as the catch-up that verified the store.
        let stored = self
            .database
            .read(&watermark_key())
            .await?
            .unwrap_or_default();
        self.membership.update(self.roster_view(renewal, sent_at));

        let horizon_start = renewal.now - self.service.config.horizon;
        self.history.set_watermarks(Watermarks {
            effective: stored.max(roster.watermark).max(horizon_start),
            stored,
        });

        let verification = &self.database.verification;
        if roster.verified == renewal.epoch {
            verification.set_epoch(roster.verified);
        } else {
            verification.set_epoch(None);
        }
        Ok(())
    }

    fn roster_view(&self, renewal: &Renewal, sent_at: Instant) -> RosterView {
        let roster = &renewal.roster;
        // The lease is counted from before the store was asked, so this replica never takes it to
        // last longer than the others do.
        let leads_until = if roster.is_led_by(&self.membership.replica) {
            Some(sent_at + LEASE)
        } else {
            None
        };
        let has_other_build = |member: &Member| member.build != self.service.build;
        RosterView {
            leads_until,
            has_peers: roster.replicas.len() > 1,
            has_mixed_builds: roster.replicas.iter().any(has_other_build),
            store_time: renewal.now,
            last_crash_in_loop: roster.last_crash_in_loop(renewal.now).unwrap_or_default(),
        }
    }
}
