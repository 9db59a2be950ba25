//! What the tasks of one running replica share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{Name, Timestamp};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::ErrorKind;
use crate::bus::Bus;
use crate::handler::registry::Registry;
use crate::handles::admission::Admission;
use crate::handles::durable::{Barrier, Commit};
use crate::handles::gate::Gate;
use crate::handles::joined::Joined;
use crate::handles::reads::{ReadSession, Reads};
use crate::handles::stalls::Stalls;
use crate::metrics::Metrics;
use crate::model::foreign::Foreign;
use crate::model::saga::SagaInfo;
use crate::record::format::Layout;
use crate::record::key::Key;
use crate::record::{self, Row};
use crate::store::{Changes, Isolation, Record, Store, StoreError, StoreResult};
use crate::tasks::committer::pace::Pace;
use crate::tasks::committer::{Applied, Queues, Request};
use crate::tasks::election::rival::Rivals;
use crate::tasks::overtake::Expired;
use crate::tasks::peers::Note;
use crate::tasks::relay::{Handover, Marks};
use crate::tasks::watch::Watchers;
use crate::turn::AfterCommit;
use crate::turn::input::{Act, Input, Reply};
use crate::turn::records::{Logged, Records};
use crate::turn::replay_lock::ReplayLock;
use crate::{Config, Error, tasks::calls as outside};

/// The pause before a task that failed tries again.
pub(crate) const RETRY: Duration = Duration::from_millis(250);
const READ_PATIENCE: Duration = Duration::from_secs(5);

/// A deliberate bug in a turn's decisions, to show that the simulator notices. Only the simulator can set one. It plants
/// all other bugs by wrapping the store or the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// A cancel of an unknown id is announced as an abort.
    UnknownIsAborted,
    /// An `at_most_once` step rejects past the pivot, and the owner lets it.
    RejectsPastPivot,
}

#[cfg(feature = "testing")]
pub(crate) use crate::testing::probe::Probe;

/// Only a test can have one.
#[cfg(not(feature = "testing"))]
pub(crate) enum Probe {}

#[cfg(not(feature = "testing"))]
impl Probe {
    pub fn wrap(
        &self,
        _: crate::handler::spec::Mode,
        _: crate::handler::spec::Prepared,
    ) -> crate::handler::spec::Prepared {
        match *self {}
    }
}

pub(crate) struct Shared {
    pub name: Name,
    pub replica: Name,
    /// A hash of the manifest and of Pavane's version.
    pub build: u64,
    pub config: Config,
    pub registry: Registry,
    pub foreign: Vec<Foreign>,
    /// It only has views, and so publishes nothing and keeps no journal.
    pub passive: bool,
    pub store: Arc<dyn Store>,
    /// The level of the turns that handle events and calls.
    pub isolation: Isolation,
    pub bus: Arc<dyn Bus>,
    pub queues: Queues,
    pub reads: Reads,
    pub admission: Admission,
    pub stalls: Stalls,
    pub joined: Joined,
    pub expired: Expired,
    pub standing: Mutex<Standing>,
    pub beating: tokio::sync::Mutex<()>,
    pub wake: Wakes,
    pub handover: Handover,
    pub marks: Marks,
    pub pace: Pace,
    pub replay_lock: ReplayLock,
    pub watchers: Watchers,
    pub barrier: Barrier,
    pub rivals: Rivals,
    pub gates: BTreeMap<Name, Gate>,
    pub metrics: Metrics,
    /// The only source of ids and jitter, so that a seed fixes a simulated run.
    pub random: Mutex<fastrand::Rng>,
    pub flaw: Option<Flaw>,
    pub probe: Option<Arc<Probe>>,
    /// No new work is taken once this is cancelled.
    pub stopping: CancellationToken,
    /// Every task ends at once when this is.
    pub killed: CancellationToken,
    pub tasks: TaskTracker,
    /// The tasks that a shutdown waits for.
    pub in_flight: TaskTracker,
}

/// What this replica knows of its place.
#[derive(Default)]
pub(crate) struct Standing {
    /// The store's epoch when it was last found to match the stream. Turns run only in that epoch.
    pub verified: Option<i64>,
    /// Rises whenever `verified` changes. While it stays the same, the store has lost nothing that this replica saw.
    pub comparisons: u64,
    /// The store was found to have gone back after the relay began its latest comparison, which is therefore void.
    pub is_comparison_void: bool,
    pub leads_until: Option<Instant>,
    /// When its relay was last found to have stalled.
    pub could_not_publish: Option<Instant>,
    pub has_peers: bool,
    /// Some live replica runs another build.
    pub is_mixed: bool,
    /// Events from before this may have been forgotten.
    pub watermark: Timestamp,
    /// The part of that which is stored, and holds whatever the horizon is.
    pub forgotten_up_to: Timestamp,
    /// Replicas have been dying, the last one at this time.
    pub crashing: Timestamp,
    /// When each handler was first seen.
    pub since: BTreeMap<Name, Timestamp>,
    /// When the scheduler will next look.
    pub next_due: Option<Timestamp>,
    /// When the store was last asked, and what went wrong.
    pub last_beat: Option<(Instant, Option<Error>)>,
    /// The store's time then.
    pub store_time: Timestamp,
    /// The handlers are recorded and the consumer exists, so the leader's duties can begin.
    pub is_declared: bool,
    pub is_drained: bool,
    pub failure: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Wakes {
    pub lease: Notify,
    pub scheduler: Notify,
    pub auditor: Notify,
    /// Tells all who wait that `Standing::verified` may have changed.
    pub verified: Notify,
    /// Tells all who wait that a view has moved on.
    pub folded: Notify,
}

/// An input on its way into a turn.
pub(crate) struct Ticket(oneshot::Receiver<Applied>);

impl Ticket {
    pub async fn applied(self) -> Result<(Reply, Commit), Error> {
        self.0
            .await
            .map_err(|_| Error::Stopped)?
            .map_err(|unapplied| unapplied.1)
    }
}

impl Shared {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let killed = self.killed.clone();
        self.tasks
            .spawn(async move { _ = killed.run_until_cancelled_owned(task).await });
    }

    /// Spawns a task that a shutdown waits for.
    pub fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn(self.in_flight.track_future(task));
    }

    /// Stops the service for good, because of something that only a person can put right.
    pub fn fail(&self, error: Error) {
        tracing::error!(service = %self.name, "{error}");
        self.standing.lock().failure.get_or_insert(error);
        self.stopping.cancel();
        self.killed.cancel();
    }

    /// Runs a task again whenever it fails in a way that may pass. Health names a task that keeps failing.
    pub async fn supervise<F: Future<Output = Result<(), Error>>>(
        &self,
        task: &str,
        mut run: impl FnMut() -> F,
    ) {
        let _running = self.stalls.clear_on_drop(task);
        loop {
            match run().await {
                Ok(()) => return,
                // A stream that is missing or misconfigured after the start is waited for, like a server that is down.
                Err(error @ Error::Config(_)) if !self.standing.lock().is_declared => {
                    return self.fail(error);
                }
                Err(error) => self.note_failure(task, &error),
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    pub async fn enqueue(&self, input: Input) -> Ticket {
        let (reply, ticket) = oneshot::channel();
        let is_renewal = matches!(input, Input::Task(_, Act::Renew { .. }));
        let queue = if is_renewal {
            &self.queues.renewals
        } else {
            &self.queues.inputs
        };
        // If the service has stopped, the ticket says so.
        let _ = queue.send(Request { input, reply }).await;
        Ticket(ticket)
    }

    pub async fn submit(&self, input: Input) -> Result<Reply, Error> {
        Ok(self.commit(input).await?.0)
    }

    /// Applies one input, and also tells which commit its reply rests on.
    pub async fn commit(&self, input: Input) -> Result<(Reply, Commit), Error> {
        match self.enqueue(input).await.applied().await? {
            (Reply::Refused(error), _) => Err(error),
            applied => Ok(applied),
        }
    }

    /// Waits for inputs to be applied, and hands them in again while the store fails, up to `tries` times.
    pub async fn redeem(&self, tickets: Vec<Ticket>, tries: usize) -> Vec<Result<Commit, Error>> {
        let mut results = vec![Err(Error::Stopped); tickets.len()];
        let mut waiting = Vec::from_iter(tickets.into_iter().enumerate());
        for tried in 1..=tries {
            let mut unapplied = Vec::new();
            for (at, ticket) in waiting.drain(..) {
                match ticket.0.await {
                    Ok(Ok((_, commit))) => results[at] = Ok(commit),
                    Ok(Err(failed)) if tried < tries => unapplied.push((at, failed.0)),
                    Ok(Err(failed)) => results[at] = Err(failed.1),
                    Err(_) => {}
                }
            }
            if !unapplied.is_empty() {
                tokio::time::sleep(RETRY).await;
            }
            for (at, input) in unapplied {
                waiting.push((at, self.enqueue(input).await));
            }
        }
        results
    }

    async fn commit_all(&self, inputs: Vec<Input>) -> Result<Vec<Commit>, Error> {
        let mut tickets = Vec::with_capacity(inputs.len());
        for input in inputs {
            tickets.push(self.enqueue(input).await);
        }
        self.redeem(tickets, 1).await.into_iter().collect()
    }

    /// Applies all of the inputs, in as few turns as can be.
    pub async fn submit_all(&self, inputs: Vec<Input>) -> Result<(), Error> {
        self.commit_all(inputs).await.map(drop)
    }

    /// As [`Self::submit_all`], and then waits until no loss of the store can undo what they did.
    pub async fn submit_all_durably(&self, inputs: Vec<Input>) -> Result<(), Error> {
        let commits = self.commit_all(inputs).await?;
        self.durable(commits).await
    }

    /// Does what a committed turn calls for.
    pub async fn follow_up(self: &Arc<Self>, after_commit: AfterCommit) {
        let row = after_commit.written.row.as_ref().map(|row| row.log.id);
        if let Some(row) = row {
            self.store.lookout().saw(row);
        }
        if row.is_some() || after_commit.written.earliest_due.is_some() {
            self.announce_commit(after_commit.written.row, after_commit.written.earliest_due)
                .await;
        }
        outside::launch(self, after_commit.launches, row);
        for (handler, key, urgency, bytes) in after_commit.queued {
            self.gates[&handler].queue(key, urgency, bytes);
        }
        self.expired.add(after_commit.expired);
        self.metrics.record(after_commit.measures);
    }

    /// Tells the leader's relay and scheduler of a commit. Without its row, the relay has to read the store.
    pub async fn announce_commit(&self, row: Option<Logged>, earliest_due: Option<Timestamp>) {
        let (leads, next_due) = {
            let standing = self.standing.lock();
            (standing.leads_until.is_some(), standing.next_due)
        };
        if !leads {
            return self
                .bus
                .tell(record::encode(&Note::Committed { due: earliest_due }))
                .await;
        }
        if earliest_due.is_some_and(|due| next_due.is_none_or(|next| due < next)) {
            self.wake.scheduler.notify_one();
        }
        match row {
            Some(row) => self.handover.add(row),
            None => self.handover.miss(),
        }
    }

    /// A session for reads whose number grows with the callers'.
    pub async fn read_session(&self) -> StoreResult<ReadSession<'_>> {
        self.reads.session().await
    }

    /// Runs a user's statements, which may take long, unless the store's connections go silent meanwhile.
    pub async fn unless_silenced<T>(&self, statements: impl Future<Output = T>) -> StoreResult<T> {
        tokio::select! { biased;
            result = statements => Ok(result),
            () = self.store.until_silence() => Err(StoreError::Unavailable("its connections have gone silent".into())),
        }
    }

    /// Changes one record in a transaction of its own, unless the store may have gone back. `change` gets the store's
    /// time and epoch.
    pub async fn edit<T: Default + Layout + Send, R: Send>(
        &self,
        key: &Key,
        change: impl FnOnce(&mut T, Timestamp, Option<i64>) -> R + Send,
    ) -> StoreResult<R> {
        self.try_edit(key, |value, now, epoch| {
            self.check_epoch(epoch).map(|()| change(value, now, epoch))
        })
        .await
    }

    /// As [`Self::edit`], but whether or not the store is verified. If `change` fails, nothing is written.
    pub async fn try_edit<T: Default + Layout + Send, R: Send>(
        &self,
        key: &Key,
        change: impl FnOnce(&mut T, Timestamp, Option<i64>) -> StoreResult<R> + Send,
    ) -> StoreResult<R> {
        let mut session = self.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(vec![key.clone()]).await?;
        let mut value = records.get(key)?.unwrap_or_default();
        let result = change(&mut value, records.now, records.epoch)?;
        records.put(key, &value, None);
        if records
            .commit((!self.passive).then(Row::default), Changes::default())
            .await?
            .row
            .is_some()
        {
            self.handover.miss();
        }
        Ok(result)
    }

    /// Reads one record without locking it.
    pub async fn read<T: Layout>(&self, key: &Key) -> StoreResult<Option<T>> {
        let found = self
            .store
            .session()
            .await?
            .get(std::slice::from_ref(key))
            .await?;
        found
            .first()
            .map(|found| record::decode(key, &found.value))
            .transpose()
    }

    /// Fails unless the store has been compared with the stream in this epoch.
    pub fn check_epoch(&self, epoch: Option<i64>) -> StoreResult<()> {
        if self.standing.lock().verified == epoch {
            return Ok(());
        }
        self.wake.lease.notify_one();
        Err(StoreError::Unavailable(
            "it is being compared with the stream".into(),
        ))
    }

    /// Reads for a caller, who must not be told of a past that the store has gone back to. It waits a little for a
    /// store that is catching up.
    pub async fn look(&self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        let began = Instant::now();
        loop {
            let changed = self.wake.verified.notified();
            let (records, epoch) = self.reads.look(keys).await?;
            match self.check_epoch(Some(epoch)) {
                Ok(()) => return Ok(records),
                Err(error) if began.elapsed() >= READ_PATIENCE || self.killed.is_cancelled() => {
                    return Err(error);
                }
                Err(_) => _ = tokio::time::timeout(RETRY, changed).await,
            }
        }
    }

    /// Waits until the store is verified, or until it is not.
    pub async fn until_verified(&self, wanted: bool) {
        self.until(|standing| standing.verified.is_some() == wanted)
            .await;
    }

    pub async fn until(&self, holds: impl Fn(&Standing) -> bool) {
        loop {
            let changed = self.wake.verified.notified();
            if holds(&self.standing.lock()) {
                return;
            }
            changed.await;
        }
    }

    pub fn set_verified(&self, epoch: Option<i64>) {
        let mut standing = self.standing.lock();
        if standing.verified != epoch {
            standing.verified = epoch;
            standing.comparisons += 1;
            self.wake.verified.notify_waiters();
        }
    }

    pub fn check_owns(&self, saga: &SagaInfo) -> Result<(), Error> {
        let stranger = || {
            Error::new(
                ErrorKind::WrongService,
                format!(
                    "`{}` does not serve the first step of `{}`, so it does not own it",
                    self.name, saga.kind
                ),
            )
        };
        self.registry
            .owned
            .contains_key(saga.kind)
            .then_some(())
            .ok_or_else(stranger)
    }

    pub fn check_waits(&self, handler: &str) -> Result<(), Error> {
        match self.registry.handlers.get(handler) {
            Some(handler) if handler.may_wait() => Ok(()),
            _ => Err(Error::new(
                ErrorKind::WrongService,
                format!(
                    "`{}` has no handler for `{handler}` that returns `Deferred`",
                    self.name
                ),
            )),
        }
    }

    pub fn since(&self, handler: &str) -> Timestamp {
        self.standing
            .lock()
            .since
            .get(handler)
            .copied()
            .unwrap_or_default()
    }

    pub fn may_have_crashed_on(&self, due: Timestamp) -> bool {
        due <= self.standing.lock().crashing
    }

    pub fn is_drained(&self) -> bool {
        self.standing.lock().is_drained
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        cfg!(feature = "testing") && self.flaw == Some(flaw)
    }

    pub fn random(&self) -> u64 {
        self.random.lock().u64(..)
    }

    /// From 0 to 1.
    pub fn jitter(&self) -> f64 {
        self.random.lock().f64()
    }
}
