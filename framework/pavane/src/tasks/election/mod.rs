//! The roster of a service's replicas, and the lease by which one of them leads.
//!
//! The leader runs the relay, the scheduler, the auditor and the views. The lease only saves duplicate work: two
//! leaders at once would do no harm. Its times come from the store's clock. A leader that cannot publish asks for
//! relief, and keeps its other duties until a replica that can takes over.

pub(crate) mod clock;
pub(crate) mod rival;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use pavane_protocol::stored::{DecodeError, FieldReader, FieldWriter, Layout};
use pavane_protocol::{Name, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::handles::peers::Note;
use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::{StoreResult, WENT_BACK};
use crate::{
    record, tasks::audit, tasks::overtake, tasks::relay, tasks::scheduler, tasks::views as view,
    turn,
};

const BEAT: Duration = Duration::from_millis(1500);
const LEAST_PAUSE: Duration = Duration::from_millis(50);
use crate::handles::history::Watermarks;
use crate::handles::membership::{LEASE, RosterView};
const AHEAD: Duration = Duration::from_secs(120);
/// Two deaths this close together look like a crash loop.
const CRASH_LOOP: Duration = Duration::from_secs(600);
/// A replica that could not publish relieves no other for this long. If none can, the lease then seldom moves.
const UNFIT_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(crate) struct Roster {
    pub replicas: Vec<Member>,
    pub leader: Option<Name>,
    /// The epoch in which the store was found to match the stream.
    pub verified: Option<i64>,
    /// How far a release that journalled no watermark had forgotten events. It no longer rises.
    watermark: Timestamp,
    /// When the last two replicas were found to have gone without leaving.
    deaths: [Timestamp; 2],
    /// The leader cannot publish.
    pub wants_relief: bool,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: Name,
    pub build: u64,
    pub started: Timestamp,
    until: Timestamp,
}

/// What a replica does to the roster besides renewing its own place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Beat {
    /// Only enrols.
    Enrol,
    /// A running replica vouches for the store.
    Enrolled,
    /// No running replica vouches for the store, so it must be compared. If `alone`, none is running at all.
    Doubt {
        alone: bool,
    },
    Usual,
    /// The store matches the stream in this epoch, or with `None` does not.
    Verify(Option<i64>),
    Leave,
}

impl Roster {
    pub fn key() -> Key {
        Key::local("roster")
    }

    pub async fn read(shared: &Shared) -> StoreResult<Self> {
        Ok(shared
            .database
            .read(&Self::key())
            .await?
            .unwrap_or_default())
    }

    fn beat(&mut self, shared: &Shared, beat: Beat, now: Timestamp) {
        let (me, before) = (&shared.membership.replica, self.replicas.len());
        let alone = beat == Beat::Doubt { alone: true };
        // A place that lasts far longer than a lease was taken while the clock was ahead.
        let is_alive = |member: &Member| member.until > now && member.until.since(now) < AHEAD;
        self.replicas
            .retain(|member| member.id == *me || (is_alive(member) && !alone));
        if self.replicas.len() < before {
            self.deaths = [self.deaths[1], now];
        }
        let started = self
            .replicas
            .iter()
            .find(|member| member.id == *me)
            .map_or(now, |member| member.started.min(now));
        self.replicas.retain(|member| member.id != *me);
        if beat != Beat::Leave {
            self.replicas.push(Member {
                id: me.clone(),
                build: shared.service.build,
                started,
                until: now + LEASE,
            });
        }
        self.watermark = self.watermark.min(now);
        self.deaths = self.deaths.map(|death| death.min(now));
        match beat {
            Beat::Doubt { .. } => self.verified = None,
            Beat::Verify(epoch) => self.verified = epoch,
            _ => {}
        }
        if beat != Beat::Enrol {
            self.choose_leader(shared, beat == Beat::Leave);
        }
    }

    fn choose_leader(&mut self, shared: &Shared, is_leaving: bool) {
        let has_stalled = relay::has_stalled(shared);
        let is_fit = {
            let mut could_not_publish = shared.could_not_publish.lock();
            if has_stalled {
                *could_not_publish = Some(Instant::now());
            }
            shared.bus.is_connected()
                && could_not_publish.is_none_or(|at| at.elapsed() >= UNFIT_FOR)
        };
        // The lease goes to the build that was rolled out last, since only it knows all the work that is waiting.
        let newest = self
            .replicas
            .iter()
            .max_by_key(|member| (member.started, &member.id))
            .map(|member| member.build);
        let is_newest = newest == Some(shared.service.build);
        match self
            .replicas
            .iter()
            .find(|member| Some(&member.id) == self.leader.as_ref())
        {
            None => {
                self.leader = (is_newest && !is_leaving).then(|| shared.membership.replica.clone())
            }
            Some(leader) => {
                let is_better =
                    self.wants_relief || (is_newest && leader.build != shared.service.build);
                if is_better && is_fit && !is_leaving {
                    self.leader = Some(shared.membership.replica.clone());
                }
            }
        }
        if self.leader.as_ref() == Some(&shared.membership.replica) {
            self.wants_relief = has_stalled;
        }
    }
}

/// Renews this replica's place, and takes note of the roster.
pub(crate) async fn beat(shared: &Shared, beat: Beat) -> StoreResult<()> {
    // One at a time, or an older answer could overwrite a newer one.
    let _turn = shared.beating.lock().await;
    let asked = Instant::now();
    let key = Roster::key();
    let result = shared
        .database
        .edit_unverified(&key, |roster: &mut Roster, now, epoch| {
            let listed = Vec::from_iter(roster.replicas.iter().map(|member| member.id.clone()));
            let others = roster
                .replicas
                .iter()
                .filter(|member| member.id != shared.membership.replica);
            let now = clock::follow_others(shared, now, others.map(|member| member.until - LEASE));
            roster.beat(shared, beat, now);
            let is_void = matches!(beat, Beat::Verify(_))
                && shared.database.verification.is_comparison_void();
            if epoch == Some(WENT_BACK) || is_void {
                roster.verified = None;
            }
            Ok((roster.clone(), listed, now, epoch))
        });
    let result = result.await;
    shared
        .membership
        .note_heartbeat(result.as_ref().err().cloned().map(Into::into));
    let (roster, listed, now, epoch) = result?;
    let went_back = epoch == Some(WENT_BACK);
    if went_back {
        tracing::warn!(service = %shared.service.name, "the store has lost commits, and will be compared with its journal");
        shared.database.verification.void_comparison();
        shared.database.verification.set_epoch(None);
        shared.database.store.rewind_detector().reset();
    }
    if beat == Beat::Enrol {
        return Ok(());
    }
    // This is read after the roster, so it is as new as the catch-up that made the store verified.
    let forgotten_up_to = turn::forgotten_up_to(shared).await?;
    let [earlier_death, later_death] = roster.deaths;
    shared.membership.update(RosterView {
        leads_until: (roster.leader.as_ref() == Some(&shared.membership.replica))
            .then_some(asked + LEASE),
        has_peers: roster.replicas.len() > 1,
        has_mixed_builds: roster
            .replicas
            .iter()
            .any(|member| member.build != shared.service.build),
        store_time: now,
        last_crash_in_loop: if now.since(earlier_death) < CRASH_LOOP {
            later_death
        } else {
            Timestamp::default()
        },
    });
    shared.history.set_watermarks(Watermarks {
        effective: forgotten_up_to
            .max(roster.watermark)
            .max(now - shared.service.config.horizon),
        stored: forgotten_up_to,
    });
    shared
        .database
        .verification
        .set_epoch(roster.verified.filter(|&verified| Some(verified) == epoch));
    if beat != Beat::Usual || went_back {
        shared
            .bus
            .broadcast(record::encode(&Note::RosterChanged))
            .await;
    } else {
        rival::after_beat(shared, &roster, &listed).await;
    }
    Ok(())
}

pub(crate) async fn run(shared: Arc<Shared>) {
    // Dropping the sender ends the term.
    let supervisor = shared.lifecycle.supervisor("lease");
    let mut term: Option<oneshot::Sender<()>> = None;
    loop {
        let leads = shared.membership.is_leader();
        term = term.filter(|term| leads && !term.is_closed());
        if leads && term.is_none() {
            let (sender, ended) = oneshot::channel();
            term = Some(sender);
            shared.lifecycle.spawn(lead(shared.clone(), ended));
        }
        // Each read that finds the store unverified asks for a beat, and the leader needs the roster to verify it.
        if shared.database.verification.epoch().is_none() {
            tokio::time::sleep(LEAST_PAUSE).await;
        }
        let _ = tokio::time::timeout(BEAT, shared.membership.until_heartbeat_is_requested()).await;
        if shared.lifecycle.is_drained() {
            return;
        }
        match beat(&shared, Beat::Usual).await {
            Ok(()) => supervisor.note_progress(),
            Err(error) => supervisor.note_failure(&error.into()),
        }
    }
}

async fn lead(shared: Arc<Shared>, ended: oneshot::Receiver<()>) {
    tracing::debug!(service = %shared.service.name, replica = %shared.membership.replica, "leading");
    let lapse = async {
        while let Some(until) = shared.membership.lease_end() {
            tokio::time::sleep_until(until).await;
        }
    };
    let duties = async {
        loop {
            shared.lifecycle.until_started().await;
            shared.database.verification.until_verified().await;
            let (audited, first_audit) = oneshot::channel();
            let views = async {
                // The auditor may have to take them back first.
                let _ = first_audit.await;
                join_all(
                    shared
                        .service
                        .registry
                        .views
                        .iter()
                        .map(|(name, view)| view::run(&shared, name, view)),
                )
                .await
            };
            let duties = async {
                tokio::join!(biased; scheduler::run(&shared), audit::run(&shared, audited), views, overtake::run(&shared))
            };
            tokio::select! { biased;
                () = shared.database.verification.until_in_doubt() => {}
                _ = duties => return,
            }
        }
    };
    tokio::select! { biased;
        _ = ended => {}
        () = lapse => {}
        () = relay::run(&shared) => {}
        () = duties => {}
    }
}
