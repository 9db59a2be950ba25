//! The auditor's loop, and the order of the steps in a round.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::finding::{Finding, Tail};
use super::loss::DoubtfulTail;
use super::observe::Observation;
use super::position::{Checkpoint, Position};
use super::repair::RepairRun;
use super::skipped::Doubt;
use super::write_chain::position_has_changed;
use super::{
    LossFinder, Observer, Pruner, ROUND_INTERVAL, Repairer, Replayer, Rewinder, SkippedEvents,
    WriteChain,
};
use crate::Error;
use crate::handles::database::Database;
use crate::handles::supervisor::Supervisor;
use crate::model::throttle::LogThrottle;
use crate::random::Random;

/// Audits the event stream, round after round. Each step of a round is the work of one part.
pub(crate) struct Auditor {
    /// A passive service has no outbox, consumer or turns, so only its views are looked after.
    pub is_passive: bool,
    pub outbox_retention: Duration,
    pub database: Arc<Database>,
    pub random: Arc<Random>,
    /// Asks for a round at once.
    pub wanted: Arc<Notify>,
    pub supervisor: Supervisor,

    pub observer: Observer,
    pub rewinder: Rewinder,
    pub loss_finder: LossFinder,
    pub repairer: Repairer,
    pub skipped: SkippedEvents,
    pub pruner: Pruner,
    pub replayer: Replayer,
}

impl Auditor {
    /// Cancels `views_may_start` once the first round has rewound the views, or found no need to.
    pub async fn run(self, views_may_start: CancellationToken) {
        let attempt = || self.audit_until_failure(&views_may_start);
        self.supervisor.supervise(attempt).await;
    }

    async fn audit_until_failure(&self, views_may_start: &CancellationToken) -> Result<(), Error> {
        let mut rounds = Rounds::open(self).await?;
        loop {
            rounds.round(views_may_start).await?;
            rounds.repair_until_next_round().await?;
            self.supervisor.note_progress();
        }
    }
}

/// What the auditor remembers between rounds. After any failure it drops all of this, and starts
/// again from what the store holds.
struct Rounds<'a> {
    auditor: &'a Auditor,
    writes: WriteChain,
    repair: RepairRun<'a>,
    /// The position that the store holds.
    saved: Position,
    /// Before the first round, events may have been acknowledged whose commits this copy of the
    /// store does not have.
    is_first: bool,
    fullness_warning: LogThrottle,
}

impl<'a> Rounds<'a> {
    async fn open(auditor: &'a Auditor) -> Result<Self, Error> {
        let database = &auditor.database;
        let writes = WriteChain::open(database.clone(), auditor.random.clone()).await?;
        database.verification.check(writes.store_epoch())?;
        let saved = database.read(&Position::key()).await?.unwrap_or_default();
        let repair = auditor.repairer.resume().await?;
        Ok(Self {
            auditor,
            writes,
            repair,
            saved,
            is_first: true,
            fullness_warning: LogThrottle::default(),
        })
    }

    async fn round(&mut self, views_may_start: &CancellationToken) -> Result<(), Error> {
        let auditor = self.auditor;
        let mut seen = auditor.observer.observe().await?;
        auditor
            .observer
            .warn_if_nearly_full(&seen.stream, &mut self.fullness_warning);
        let mut position = self.saved.clone();
        position.forget_times_after(seen.now);

        let finding = Finding::new(&position, &seen, auditor.outbox_retention);
        let tail = self.go_back(&mut position, &seen, finding).await?;
        if finding.is_consumer_past_end {
            auditor.observer.replace_consumer(&mut seen).await?;
        }
        views_may_start.cancel();

        let read_to = if auditor.is_passive {
            seen.stream.last
        } else {
            self.begin_repair(&position, &seen, finding, tail).await?;
            let doubt = Doubt::new(finding.tail, self.is_first);
            auditor.skipped.read(&mut position, &seen, doubt).await?
        };

        let checkpoint = Checkpoint {
            at: seen.now,
            sequence: seen.stream.last,
            time: seen.stream.last_time,
            read_to,
        };
        if finding.tail != Tail::Intact || self.is_first || position.distrust.is_active() {
            auditor
                .rewinder
                .check_unchanged(&position, &checkpoint, &seen.stream)
                .await?;
        }
        position.note_round(checkpoint, &seen, auditor.outbox_retention);
        self.save(position).await?;
        self.is_first = false;

        if !auditor.is_passive {
            let oldest_needed = self.repair.oldest_needed_row();
            auditor
                .pruner
                .prune(&self.saved, oldest_needed, seen.earlier_clock())
                .await?;
            auditor.replayer.replay_next().await?;
        }
        Ok(())
    }

    /// Goes back to the newest checkpoint that still holds, unless the tail is known to be intact.
    async fn go_back(
        &mut self,
        position: &mut Position,
        seen: &Observation,
        finding: Finding,
    ) -> Result<Option<DoubtfulTail>, Error> {
        if finding.tail == Tail::Intact {
            return Ok(None);
        }
        let intact_to = self
            .auditor
            .rewinder
            .go_back(position, seen, &mut self.writes)
            .await?;
        let has_lost_checkpoint = intact_to < self.saved.newest().sequence;
        Ok(Some(DoubtfulTail {
            intact_to,
            is_certain: finding.tail == Tail::Disrupted || has_lost_checkpoint,
        }))
    }

    /// Begins a repair, if the stream may have lost any of this service's events.
    async fn begin_repair(
        &mut self,
        position: &Position,
        seen: &Observation,
        finding: Finding,
        tail: Option<DoubtfulTail>,
    ) -> Result<(), Error> {
        self.repair.note_conditions(seen);
        let loss_finder = &self.auditor.loss_finder;
        if let Some(loss) = loss_finder
            .find(position, &seen.stream, finding.removal, tail)
            .await?
        {
            self.repair.begin(&mut self.writes, loss).await?;
        }
        Ok(())
    }

    async fn save(&mut self, position: Position) -> Result<(), Error> {
        if position == self.saved {
            return Ok(());
        }
        let replace = |stored: &mut Position| {
            if *stored != self.saved {
                return Err(position_has_changed());
            }
            stored.clone_from(&position);
            Ok(())
        };
        self.writes.edit(&Position::key(), replace).await?;
        self.saved = position;
        Ok(())
    }

    /// Waits until the next round is due or asked for, and takes the repair's steps meanwhile.
    async fn repair_until_next_round(&mut self) -> Result<(), Error> {
        let next_round = Instant::now() + ROUND_INTERVAL;
        loop {
            let next_step = self.repair.next_step_at().filter(|&due| due < next_round);
            let deadline = next_step.unwrap_or(next_round);
            let is_round_wanted = timeout_at(deadline, self.auditor.wanted.notified())
                .await
                .is_ok();
            if is_round_wanted || next_step.is_none() {
                return Ok(());
            }
            self.repair.step(&mut self.writes).await?;
        }
    }
}
