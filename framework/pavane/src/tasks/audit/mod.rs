//! The auditor: notices what the broker has lost, puts back this service's part, and reads what its consumer skipped.
//!
//! After a loss NATS reuses sequences, a consumer may skip, and a stale ack may acknowledge a new message. But that
//! takes a restart, an election or a deletion, which change the stream's epoch. While the epoch stands, a round only
//! notes a checkpoint. When it changes, the auditor goes back to the newest checkpoint that still holds.
//!
//! Other losses leave the sequences alone. A purge or a deleted message shows in the stream's counts. A damaged message
//! shows only to a service that tries to read it, which then asks the others to send it again.

mod chores;
mod damage;
pub(crate) mod foreign;
mod loss;
mod notices;
mod position;
mod repair;
mod scan;
mod skipped;
mod writes;

use std::time::Duration;

use futures_util::future::join_all;
use pavane_protocol::{Timestamp, Version};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use self::chores::chores;
use self::loss::Tail;
use self::position::{Audit, Checkpoint};
#[cfg(feature = "testing")]
pub(crate) use self::repair::Repair;
use self::repair::{Conditions, Repairer};
use self::skipped::Doubt;
pub(crate) use self::writes::Writes;
use crate::bus::{ConsumerState, Stream, StreamState, Subscription};
use crate::record::ViewState;

use crate::Error;
use crate::shared::Shared;

const ROUND: Duration = Duration::from_secs(1);
/// How long acks are not believed after a change of epoch or of builds. Longer than any can be in flight.
const DISTRUST: Duration = Duration::from_secs(20);
/// A stream that is fuller than this is warned of, at this interval.
const NEARLY_FULL: f64 = 0.8;
const WARNING_INTERVAL: Duration = Duration::from_secs(600);

/// `audited` is dropped once the views can safely start.
pub(crate) async fn run(shared: &Shared, audited: oneshot::Sender<()>) {
    let audited = parking_lot::Mutex::new(Some(audited));
    // After any failure the auditor starts again from what the store holds.
    let rounds = || async {
        let mut auditor = Auditor::open(shared).await?;
        loop {
            auditor.round(|| drop(audited.lock().take())).await?;
            auditor.repair_until_next_round().await?;
            shared.lifecycle.stalls.clear("auditor");
        }
    };
    let foreign = join_all(
        shared
            .service
            .foreign
            .iter()
            .map(|each| foreign::run(shared, each)),
    );
    let supervisor = shared.lifecycle.supervisor("auditor");
    tokio::join!(biased; supervisor.supervise(rounds), foreign);
}

struct Auditor<'a> {
    shared: &'a Shared,
    writes: Writes,
    repairer: Repairer,
    /// What the store holds.
    saved: Audit,
    /// Events may have been acknowledged whose commits this copy of the store does not have.
    is_first: bool,
    warned_at: Option<Instant>,
}

impl<'a> Auditor<'a> {
    async fn open(shared: &'a Shared) -> Result<Self, Error> {
        let writes = Writes::open(shared.database.clone(), shared.random.clone()).await?;
        shared.database.verification.check(writes.epoch)?;
        let saved = shared
            .database
            .read(&Audit::key())
            .await?
            .unwrap_or_default();
        Ok(Self {
            shared,
            writes,
            repairer: Repairer::open(shared).await?,
            saved,
            is_first: true,
            warned_at: None,
        })
    }

    async fn repair_until_next_round(&mut self) -> Result<(), Error> {
        let next_round = Instant::now() + ROUND;
        loop {
            let next_step = self.repairer.due().filter(|&due| due < next_round);
            let is_woken = timeout_at(
                next_step.unwrap_or(next_round),
                self.shared.audit_wanted.notified(),
            )
            .await
            .is_ok();
            if is_woken || next_step.is_none() {
                return Ok(());
            }
            self.repairer.step(self.shared, &mut self.writes).await?;
        }
    }

    async fn round(&mut self, views_may_start: impl Fn()) -> Result<(), Error> {
        let shared = self.shared;
        let now = shared.database.store.session().await?.now().await?;
        let mut audit = self.saved.clone();
        audit.forget_times_after(now);
        let subscription = shared.subscriptions.events_of_every_build().await?;
        let (mut consumer, state) = look(shared, &subscription).await?;
        shared
            .subscriptions
            .store_filters(&subscription, &consumer)
            .await?;
        self.warn_if_nearly_full(&state);

        let has_changed = state.epoch != audit.epoch || state.holes() > audit.holes;
        let is_upset = has_changed || state.epoch.is_none() || state.last < audit.newest().sequence;
        let mut tail = None;
        if is_upset {
            let whole_to = self.go_back(&mut audit, &state, &consumer, now).await?;
            tail = Some(Tail {
                whole_to,
                is_certain: has_changed || whole_to < self.saved.newest().sequence,
            });
            if consumer.delivered > state.last {
                shared.bus.unsubscribe(&subscription).await?;
                consumer = shared.bus.subscribe(&subscription).await?;
            }
        }
        views_may_start();

        let mut read_to = state.last;
        if !shared.service.is_passive {
            self.repairer.conditions = conditions(shared, &state, &consumer, now);
            if let Some(loss) = loss::find(shared, &audit, &state, tail, now).await? {
                self.repairer.begin(shared, &mut self.writes, loss).await?;
            }
            let doubt = if self.is_first || has_changed {
                Doubt::AcksAndBacklog
            } else if is_upset {
                Doubt::Acks
            } else {
                Doubt::None
            };
            read_to = skipped::read(
                shared,
                &mut audit,
                &state,
                &subscription,
                &consumer,
                now,
                doubt,
            )
            .await?;
        }

        let checkpoint = Checkpoint {
            at: now,
            sequence: state.last,
            time: state.last_time,
            read_to,
        };
        if is_upset || self.is_first || audit.distrust.is_active() {
            loss::check_unchanged(shared, &audit, &checkpoint, &state).await?;
        }
        audit.note(
            checkpoint,
            &state,
            &consumer,
            shared.service.config.outbox_retention,
        );
        self.save(audit).await?;
        self.is_first = false;
        if !shared.service.is_passive {
            chores(
                shared,
                &self.saved,
                self.repairer.oldest_needed(),
                earlier_clock(&state, now),
            )
            .await?;
        }
        Ok(())
    }

    fn warn_if_nearly_full(&mut self, state: &StreamState) {
        if state.fullness >= NEARLY_FULL
            && self
                .warned_at
                .is_none_or(|at| at.elapsed() >= WARNING_INTERVAL)
        {
            let percent = (100.0 * state.fullness).floor();
            tracing::warn!(service = %self.shared.service.name, "the event stream is {percent}% full, and sagas stop when it is full: raise its limit, or lower its `max_age`");
            self.warned_at = Some(Instant::now());
        }
    }

    /// Takes the audit and the views back to the newest checkpoint that still holds, and returns its sequence.
    async fn go_back(
        &mut self,
        audit: &mut Audit,
        state: &StreamState,
        consumer: &ConsumerState,
        now: Timestamp,
    ) -> Result<u64, Error> {
        let shared = self.shared;
        if !audit.checkpoints.is_empty() {
            audit.distrust.until = now + DISTRUST;
            audit.distrust.sequence = audit
                .distrust
                .sequence
                .max(audit.newest().sequence)
                .max(consumer.delivered);
        }
        loss::drop_fallen_checkpoints(shared, audit, state, now).await?;
        let standing = audit.newest().sequence;
        for view in shared.service.registry.views.values() {
            let rewind = |view: &mut ViewState| {
                view.rewind(standing);
                Ok(())
            };
            self.writes
                .edit(&ViewState::key(&view.stored_name), rewind)
                .await?;
        }
        Ok(standing)
    }

    async fn save(&mut self, audit: Audit) -> Result<(), Error> {
        if audit == self.saved {
            return Ok(());
        }
        let replace = |stored: &mut Audit| {
            if *stored != self.saved {
                return Err(writes::position_has_changed());
            }
            stored.clone_from(&audit);
            Ok(())
        };
        self.writes.edit(&Audit::key(), replace).await?;
        self.saved = audit;
        Ok(())
    }
}

/// How the consumer and then the stream stand. If either cannot be asked, the stream is made again if it is missing.
async fn look(
    shared: &Shared,
    subscription: &Subscription,
) -> Result<(ConsumerState, StreamState), Error> {
    let ask = async {
        let consumer = if shared.service.is_passive {
            ConsumerState::default()
        } else {
            shared.bus.subscribe(subscription).await?
        };
        Ok((consumer, shared.bus.state(&Stream::Events).await?))
    };
    let answers = ask.await;
    if answers.is_err() {
        shared.bus.prepare(&Stream::Events).await?;
    }
    answers
}

fn conditions(
    shared: &Shared,
    state: &StreamState,
    consumer: &ConsumerState,
    now: Timestamp,
) -> Conditions {
    let kept_for = state
        .max_age
        .unwrap_or(shared.service.config.stream_retention)
        .min(shared.service.config.stream_retention);
    let oldest_row = Version::at(earlier_clock(state, now) - kept_for);
    Conditions {
        now,
        oldest_row,
        last_sequence: state.last,
        backlog: consumer.backlog,
    }
}

/// The time by which to give up on old rows: a clock that runs ahead must not make them look older than they are.
fn earlier_clock(state: &StreamState, store_time: Timestamp) -> Timestamp {
    state
        .now
        .map_or(store_time, |broker_time| broker_time.min(store_time))
}
