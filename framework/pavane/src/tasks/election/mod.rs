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

use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::{StoreResult, WENT_BACK};
use crate::tasks::peers::Note;
use crate::{
    record, tasks::audit, tasks::overtake, tasks::relay, tasks::scheduler, tasks::views as view,
    turn,
};

const BEAT: Duration = Duration::from_millis(1500);
const LEAST_PAUSE: Duration = Duration::from_millis(50);
/// With one beat to notice, a dead leader is replaced within 8 s.
pub(crate) const LEASE: Duration = Duration::from_secs(6);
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
        Ok(shared.read(&Self::key()).await?.unwrap_or_default())
    }

    fn beat(&mut self, shared: &Shared, beat: Beat, now: Timestamp) {
        let (me, before) = (&shared.replica, self.replicas.len());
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
                build: shared.build,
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
            let mut standing = shared.standing.lock();
            if has_stalled {
                standing.could_not_publish = Some(Instant::now());
            }
            shared.bus.is_connected()
                && standing
                    .could_not_publish
                    .is_none_or(|at| at.elapsed() >= UNFIT_FOR)
        };
        // The lease goes to the build that was rolled out last, since only it knows all the work that is waiting.
        let newest = self
            .replicas
            .iter()
            .max_by_key(|member| (member.started, &member.id))
            .map(|member| member.build);
        let is_newest = newest == Some(shared.build);
        match self
            .replicas
            .iter()
            .find(|member| Some(&member.id) == self.leader.as_ref())
        {
            None => self.leader = (is_newest && !is_leaving).then(|| shared.replica.clone()),
            Some(leader) => {
                let is_better = self.wants_relief || (is_newest && leader.build != shared.build);
                if is_better && is_fit && !is_leaving {
                    self.leader = Some(shared.replica.clone());
                }
            }
        }
        if self.leader.as_ref() == Some(&shared.replica) {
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
    let result = shared.try_edit(&key, |roster: &mut Roster, now, epoch| {
        let listed = Vec::from_iter(roster.replicas.iter().map(|member| member.id.clone()));
        let others = roster
            .replicas
            .iter()
            .filter(|member| member.id != shared.replica);
        let now = clock::follow_others(shared, now, others.map(|member| member.until - LEASE));
        roster.beat(shared, beat, now);
        let is_void = matches!(beat, Beat::Verify(_)) && shared.standing.lock().is_comparison_void;
        if epoch == Some(WENT_BACK) || is_void {
            roster.verified = None;
        }
        Ok((roster.clone(), listed, now, epoch))
    });
    let result = result.await;
    shared.standing.lock().last_beat = Some((
        Instant::now(),
        result.as_ref().err().cloned().map(Into::into),
    ));
    let (roster, listed, now, epoch) = result?;
    let went_back = epoch == Some(WENT_BACK);
    if went_back {
        tracing::warn!(service = %shared.name, "the store has lost commits, and will be compared with its journal");
        shared.standing.lock().is_comparison_void = true;
        shared.set_verified(None);
        shared.store.lookout().reset();
    }
    if beat == Beat::Enrol {
        return Ok(());
    }
    // This is read after the roster, so it is as new as the catch-up that made the store verified.
    let forgotten_up_to = turn::forgotten_up_to(shared).await?;
    {
        let mut standing = shared.standing.lock();
        standing.leads_until =
            (roster.leader.as_ref() == Some(&shared.replica)).then_some(asked + LEASE);
        standing.has_peers = roster.replicas.len() > 1;
        standing.is_mixed = roster
            .replicas
            .iter()
            .any(|member| member.build != shared.build);
        standing.store_time = now;
        standing.forgotten_up_to = forgotten_up_to;
        standing.watermark = forgotten_up_to
            .max(roster.watermark)
            .max(now - shared.config.horizon);
        let [earlier, later] = roster.deaths;
        standing.crashing = if now.since(earlier) < CRASH_LOOP {
            later
        } else {
            Timestamp::default()
        };
    }
    shared.set_verified(roster.verified.filter(|&verified| Some(verified) == epoch));
    if beat != Beat::Usual || went_back {
        shared.bus.tell(record::encode(&Note::RosterChanged)).await;
    } else {
        rival::after_beat(shared, &roster, &listed).await;
    }
    Ok(())
}

pub(crate) async fn run(shared: Arc<Shared>) {
    // Dropping the sender ends the term.
    let mut term: Option<oneshot::Sender<()>> = None;
    loop {
        let leads = shared.standing.lock().leads_until.is_some();
        term = term.filter(|term| leads && !term.is_closed());
        if leads && term.is_none() {
            let (sender, ended) = oneshot::channel();
            term = Some(sender);
            shared.spawn(lead(shared.clone(), ended));
        }
        // Each read that finds the store unverified asks for a beat, and the leader needs the roster to verify it.
        if shared.standing.lock().verified.is_none() {
            tokio::time::sleep(LEAST_PAUSE).await;
        }
        let _ = tokio::time::timeout(BEAT, shared.wake.lease.notified()).await;
        if shared.is_drained() {
            return;
        }
        match beat(&shared, Beat::Usual).await {
            Ok(()) => shared.stalls.clear("lease"),
            Err(error) => shared.note_failure("lease", &error.into()),
        }
    }
}

async fn lead(shared: Arc<Shared>, ended: oneshot::Receiver<()>) {
    tracing::debug!(service = %shared.name, replica = %shared.replica, "leading");
    let lapse = async {
        let still_leads = || {
            let mut standing = shared.standing.lock();
            standing.leads_until = standing.leads_until.filter(|&until| until > Instant::now());
            standing.leads_until
        };
        while let Some(until) = still_leads() {
            tokio::time::sleep_until(until).await;
        }
    };
    let duties = async {
        loop {
            shared
                .until(|standing| standing.verified.is_some() && standing.is_declared)
                .await;
            let (audited, first_audit) = oneshot::channel();
            let views = async {
                // The auditor may have to take them back first.
                let _ = first_audit.await;
                join_all(
                    shared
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
                () = shared.until_verified(false) => {}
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
