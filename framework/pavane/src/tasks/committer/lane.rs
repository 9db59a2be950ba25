//! Commits turns one after another, and finds the input at fault when one cannot be committed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::blocked::{Blocked, LONG_WAIT};
use crate::handles::turns::{Applied, Request, Unapplied};
use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::{CachedSession, Isolation, OutboxRow, StoreError, StoreResult};
use crate::turn::input::{Act, Held, Input};
use crate::turn::lock_plan::LockPlan;
use crate::turn::{AfterCommit, Turn};
use crate::{Error, handler::plain};

const TURN_BYTES: usize = 4 << 20;
/// How long inputs wait for a database that cannot be reached, or for a lock, before their senders are told.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Lane {
    shared: Arc<Shared>,
    /// What health calls its work.
    supervisor: crate::handles::supervisor::Supervisor,
    isolation: Isolation,

    session: CachedSession,
    blocked: Blocked,
}

impl Lane {
    pub fn new(shared: Arc<Shared>, part: &'static str, isolation: Isolation) -> Self {
        Self {
            supervisor: shared.lifecycle.supervisor(part),
            shared,
            isolation,

            session: CachedSession::default(),
            blocked: Blocked::default(),
        }
    }

    /// Waits between turns. If it is time to try the blocked inputs again, it does that instead, and gives `None`.
    pub async fn wait_for<T>(&mut self, wait: impl Future<Output = T>) -> Option<T> {
        let Some(next_try) = self.blocked.next_try() else {
            return Some(self.session.idle(wait).await);
        };
        if Instant::now() < next_try
            && let Ok(result) = timeout_at(next_try, wait).await
        {
            return Some(result);
        }
        Box::pin(self.retry_blocked()).await;
        None
    }

    async fn retry_blocked(&mut self) {
        while let Some((request, since)) = self.blocked.next() {
            match self.persist(&[&request.input]).await {
                Ok(after_commit) => self.answer(vec![request], after_commit).await,
                Err(error @ StoreError::Conflict(_)) => {
                    self.blocked.add(request, since);
                    let overdue = self.blocked.take_older_than(PATIENCE);
                    self.give_back(overdue, error);
                    break;
                }
                Err(_) => self.serve(vec![request]).await,
            }
        }
        self.blocked.pause();
    }

    pub async fn serve_all(&mut self, waiting: Vec<Request>) {
        let (mut turn, mut bytes) = (Vec::with_capacity(waiting.len()), 0);
        for request in waiting {
            if matches!(request.input, Input::Task(_, Act::Alone(_))) {
                self.serve(vec![request]).await;
                continue;
            }
            bytes += request.input.bytes();
            turn.push(request);
            if bytes > TURN_BYTES {
                bytes = 0;
                self.serve(std::mem::take(&mut turn)).await;
            }
        }
        self.serve(turn).await;
    }

    /// Commits the requests, in halves if one of them keeps the rest from it.
    async fn serve(&mut self, requests: Vec<Request>) {
        let began = Instant::now();
        let mut parts = vec![requests];
        while let Some(mut part) = parts.pop().filter(|part| !part.is_empty()) {
            match self
                .persist(&Vec::from_iter(part.iter().map(|request| &request.input)))
                .await
            {
                Ok(after_commit) => self.answer(part, after_commit).await,
                // A turn that timed out may only have been too large for the line.
                Err(StoreError::TimedOut(_)) if part.len() > 1 => {
                    let second = part.split_off(part.len() / 2);
                    parts.extend([second, part]);
                }
                Err(error) if error.is_unavailable() || matches!(error, StoreError::Corrupt(_)) => {
                    part.extend(parts.drain(..).flatten());
                    self.give_back(part, error);
                }
                Err(_) if part.len() > 1 => {
                    let second = part.split_off(part.len() / 2);
                    parts.extend([second, part]);
                }
                Err(StoreError::Conflict(_)) => self.blocked.add(part.remove(0), began),
                // The event would only be delivered again, for ever.
                Err(StoreError::Data(why) | StoreError::Damaged(why))
                    if let Input::Event(arrival) = &part[0].input =>
                {
                    let key = Key::inbox(arrival.event.id, plain::HELD);
                    let held = Held::Unhandled(Box::new((*arrival.event).clone()));
                    part[0].input = Input::Task(
                        key,
                        Act::Hold(held, format!("the event cannot be handled: {why}")),
                    );
                    parts.push(part);
                }
                Err(error) => self.give_back(part, error),
            }
        }
    }

    async fn answer(&mut self, requests: Vec<Request>, mut after_commit: AfterCommit) {
        let replies = std::mem::take(&mut after_commit.replies);
        let commit = after_commit.commit();
        self.supervisor.note_progress();
        self.shared.follow_up(after_commit).await;
        for (request, reply) in requests.into_iter().zip(replies) {
            let _ = request.reply.send(Ok(Applied { reply, commit }));
        }
    }

    fn give_back(&self, requests: Vec<Request>, error: StoreError) {
        let error = Error::from(error);
        if !requests.is_empty() {
            self.supervisor.note_failure(&error);
        }
        for request in requests {
            let _ = request.reply.send(Err(Box::new(Unapplied {
                input: request.input,
                error: error.clone(),
            })));
        }
    }

    /// Runs the turn until it commits, or until it is clear that it will not.
    async fn persist(&mut self, inputs: &[&Input]) -> StoreResult<AfterCommit> {
        let began = Instant::now();
        let mut blame = None;
        let mut plan = LockPlan::default();
        let mut pause = Duration::from_millis(1);
        loop {
            let tried = Instant::now();

            let error = match self.attempt(inputs, blame.clone(), &mut plan).await {
                Ok(after_commit) => return Ok(after_commit),
                Err(error) => error,
            };

            match &error {
                StoreError::Conflict(_) if tried.elapsed() >= LONG_WAIT => {
                    self.blocked.note_long_wait()
                }
                StoreError::Conflict(_) => {}
                _ => self.session.release(),
            }
            match &error {
                StoreError::Conflict(_)
                    if began.elapsed() < LONG_WAIT && !self.blocked.is_hurried() =>
                {
                    plan.restart()
                }
                error
                    if error.is_unavailable()
                        && began.elapsed() < PATIENCE
                        && !self.shared.lifecycle.is_drained() =>
                {
                    plan = LockPlan::default();
                }
                // A SQL handler that makes its transaction fail must use up attempts, or it would come back for ever.
                StoreError::Data(why) if inputs.len() == 1 && blame.is_none() => {
                    blame = Some(why.to_string());
                    plan = LockPlan::default();
                }
                _ => return Err(error),
            }
            sleep(pause.mul_f64(self.shared.random.jitter())).await;
            pause = (pause * 2).min(Duration::from_millis(200));
        }
    }

    async fn attempt(
        &mut self,
        inputs: &[&Input],
        blame: Option<String>,
        plan: &mut LockPlan,
    ) -> StoreResult<AfterCommit> {
        let store = &*self.shared.database.store;
        let session = self.session.get(store).await?.session;
        let mut tx = session.begin_at(self.isolation).await?;
        if self.blocked.is_hurried() {
            tx.shorten_lock_timeout().await?;
        }
        let mut turn = Turn::new(&self.shared, tx);
        turn.blame = blame;
        turn.records.lock_plan = store.overlaps().then_some(plan);
        turn.sql.is_shared = inputs.len() > 1 && store.overlaps() && store.can_share_turns();
        turn.apply(inputs).await?;
        let (tx, after_commit) = turn.write().await?;
        match (tx.commit().await, &after_commit.written.row) {
            (Err(error), Some(row)) if error.is_unavailable() => {
                self.session.release();
                if was_committed(&self.shared, &self.supervisor, &row.log).await {
                    Ok(after_commit)
                } else {
                    // The turn was written in time, so a smaller one would not help.
                    Err(error.into_outage())
                }
            }
            (result, _) => result.map(|()| after_commit),
        }
    }
}

/// The answer to a commit was lost. Not every input can safely be applied twice, so find out, however long it takes.
async fn was_committed(
    shared: &Shared,
    supervisor: &crate::handles::supervisor::Supervisor,
    row: &OutboxRow,
) -> bool {
    loop {
        match async {
            shared
                .database
                .store
                .session()
                .await?
                .was_committed(row)
                .await
        }
        .await
        {
            Ok(committed) => return committed,
            Err(error) => supervisor.note_failure(&error.into()),
        }
        sleep(Duration::from_millis(200)).await;
    }
}
