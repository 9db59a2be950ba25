//! Commits turns one after another, and finds the input at fault when a turn cannot be committed.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Committer;
use super::blocked::{Blocked, BlockedRequest, LONG_WAIT};
use crate::Error;
use crate::handles::supervisor::Supervisor;
use crate::handles::turns::{Applied, Request, Unapplied};
use crate::record::{DeadLetter, LockPlan};
use crate::store::{CachedSession, Isolation, OutboxRow, StoreError, StoreResult};
use crate::turn::{AfterCommit, Input, JobUpdate, TransactionKind, TurnOptions};

/// A turn takes no more inputs once they hold this much.
const MAX_TURN_BYTES: usize = 4 << 20;
/// How long inputs wait for a database that cannot be reached, or for a lock, before their senders
/// are told.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between the attempts at one turn doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Lane<'c> {
    committer: &'c Committer,
    supervisor: Supervisor,
    isolation: Isolation,
    session: CachedSession,
    blocked: Blocked,
}

/// What to do with the inputs of a turn that could not be committed.
#[derive(Debug, PartialEq, Eq)]
enum Remedy {
    /// Try each half, since one input may be keeping the others from committing.
    Split,
    /// Nothing can be committed at present, so every sender is told.
    FailAll,
    /// The one input waits for a lock, apart from the others.
    SetAside,
    /// The one input is an event that would otherwise be delivered again for ever.
    DeadLetter,
    /// The sender of the one input is told.
    Fail,
}

fn choose_remedy(error: &StoreError, inputs: usize, is_event: bool) -> Remedy {
    match error {
        // A turn that timed out may only have been too large, or too slow.
        StoreError::TimedOut(_) if inputs > 1 => Remedy::Split,
        StoreError::Corrupt(_) => Remedy::FailAll,
        _ if error.is_unavailable() => Remedy::FailAll,
        _ if inputs > 1 => Remedy::Split,
        StoreError::Conflict(_) => Remedy::SetAside,
        StoreError::Data(_) | StoreError::Damaged(_) if is_event => Remedy::DeadLetter,
        _ => Remedy::Fail,
    }
}

impl<'c> Lane<'c> {
    /// Health calls the lane's work `name`.
    pub fn new(committer: &'c Committer, name: &str, isolation: Isolation) -> Self {
        Self {
            committer,
            supervisor: committer.lifecycle.supervisor(name),
            isolation,
            session: CachedSession::default(),
            blocked: Blocked::default(),
        }
    }

    /// Waits between turns. If the time comes to try the blocked inputs again, it does that
    /// instead, and gives `None`.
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

    /// Tries the blocked inputs one by one, until one is still blocked.
    async fn retry_blocked(&mut self) {
        while let Some(blocked) = self.blocked.pop() {
            match self.commit_turn(&[&blocked.request.input]).await {
                Ok(after_commit) => self.answer(vec![blocked.request], after_commit).await,
                Err(error @ StoreError::Conflict(_)) => {
                    self.blocked.push(blocked);
                    let overdue = self.blocked.take_older_than(STORE_TIMEOUT);
                    self.give_back(overdue, error);
                    break;
                }
                Err(error) => {
                    let mut parts = Vec::new();
                    self.remedy(vec![blocked.request], error, blocked.since, &mut parts);
                    self.commit_parts(parts).await;
                }
            }
        }
        self.blocked.note_try();
    }

    /// Commits the requests, in as few turns as their sizes allow.
    pub async fn commit_all(&mut self, requests: Vec<Request>) {
        let mut turn = Vec::with_capacity(requests.len());
        let mut bytes = 0;
        for request in requests {
            if let Input::Job(_, JobUpdate::RunAlone(_)) = request.input {
                self.commit_parts(vec![vec![request]]).await;
                continue;
            }
            bytes += request.input.bytes();
            turn.push(request);
            if bytes > MAX_TURN_BYTES {
                bytes = 0;
                self.commit_parts(vec![std::mem::take(&mut turn)]).await;
            }
        }
        if !turn.is_empty() {
            self.commit_parts(vec![turn]).await;
        }
    }

    /// Commits each part in a turn, beginning with the last.
    async fn commit_parts(&mut self, mut parts: Vec<Vec<Request>>) {
        let began = Instant::now();
        while let Some(part) = parts.pop() {
            let inputs: Vec<&Input> = part.iter().map(|request| &request.input).collect();
            match self.commit_turn(&inputs).await {
                Ok(after_commit) => self.answer(part, after_commit).await,
                Err(error) => self.remedy(part, error, began, &mut parts),
            }
        }
    }

    /// Deals with a part that could not be committed. What is to be tried next is added to `parts`.
    fn remedy(
        &mut self,
        mut part: Vec<Request>,
        error: StoreError,
        since: Instant,
        parts: &mut Vec<Vec<Request>>,
    ) {
        let is_event = matches!(part[0].input, Input::Event(_));
        match choose_remedy(&error, part.len(), is_event) {
            Remedy::Split => {
                let second_half = part.split_off(part.len() / 2);
                parts.push(second_half);
                parts.push(part);
            }
            Remedy::FailAll => {
                part.extend(parts.drain(..).flatten());
                self.give_back(part, error);
            }
            Remedy::SetAside => self.blocked.push(BlockedRequest {
                request: part.remove(0),
                since,
            }),
            Remedy::DeadLetter => {
                if let Input::Event(delivery) = &part[0].input {
                    let event = &delivery.event;
                    let error = format!("the event cannot be handled: {error}");
                    part[0].input =
                        Input::dead_letter(event.id, DeadLetter::unhandled(event), error);
                }
                parts.push(part);
            }
            Remedy::Fail => self.give_back(part, error),
        }
    }

    async fn answer(&mut self, requests: Vec<Request>, mut after_commit: AfterCommit) {
        let replies = std::mem::take(&mut after_commit.replies);
        let commit = after_commit.commit();
        self.supervisor.note_progress();
        self.committer.dispatcher.dispatch(after_commit).await;
        for (request, reply) in requests.into_iter().zip(replies) {
            // The sender may have stopped waiting.
            let _ = request.reply.send(Ok(Applied { reply, commit }));
        }
    }

    fn give_back(&self, requests: Vec<Request>, error: StoreError) {
        if requests.is_empty() {
            return;
        }
        let error = Error::from(error);
        self.supervisor.note_failure_or_stop(&error);
        for request in requests {
            let unapplied = Unapplied {
                input: request.input,
                error: error.clone(),
            };
            let _ = request.reply.send(Err(Box::new(unapplied)));
        }
    }

    /// Runs a turn until it commits, or until it is clear that it will not.
    async fn commit_turn(&mut self, inputs: &[&Input]) -> StoreResult<AfterCommit> {
        let began = Instant::now();
        let mut blame = None;
        let mut lock_plan = LockPlan::default();
        let mut pause = FIRST_PAUSE;
        loop {
            let attempt_began = Instant::now();
            let error = match self
                .attempt_turn(inputs, blame.clone(), &mut lock_plan)
                .await
            {
                Ok(after_commit) => return Ok(after_commit),
                Err(error) => error,
            };

            if let StoreError::Conflict(_) = error {
                if attempt_began.elapsed() >= LONG_WAIT {
                    self.blocked.note_long_wait();
                }
                if began.elapsed() >= LONG_WAIT || self.blocked.avoids_waits() {
                    return Err(error);
                }
                lock_plan.restart();
            } else {
                self.session.release();
                let may_wait_for_store =
                    began.elapsed() < STORE_TIMEOUT && !self.committer.lifecycle.is_drained();
                match error {
                    _ if error.is_unavailable() && may_wait_for_store => {}
                    // A SQL handler that makes its transaction fail has to use up attempts, or it
                    // would come back for ever.
                    StoreError::Data(why) if inputs.len() == 1 && blame.is_none() => {
                        blame = Some(why.to_string())
                    }
                    _ => return Err(error),
                }
                lock_plan = LockPlan::default();
            }

            sleep(pause.mul_f64(self.committer.random.jitter())).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn attempt_turn(
        &mut self,
        inputs: &[&Input],
        blame: Option<String>,
        lock_plan: &mut LockPlan,
    ) -> StoreResult<AfterCommit> {
        let session = self.session.get(&*self.committer.store).await?.session;
        let mut tx = session.begin_at(self.isolation).await?;
        if self.blocked.avoids_waits() {
            tx.shorten_lock_timeout().await?;
        }

        let kind = if inputs.len() > 1 {
            TransactionKind::Batch
        } else {
            TransactionKind::Single
        };
        let options = TurnOptions {
            kind,
            blame,
            lock_plan: Some(lock_plan),
        };
        let mut turn = self.committer.factory.begin(tx, options);
        let began = Instant::now();
        let writing = async {
            turn.apply(inputs).await?;
            turn.write().await
        };
        let written = writing.await;
        let (tx, after_commit) =
            written.map_err(|error| error.in_transaction_of(began.elapsed()))?;
        let Err(error) = tx.commit().await else {
            return Ok(after_commit);
        };

        // The commit may have succeeded, and only its answer been lost.
        if error.is_unavailable()
            && let Some(row) = &after_commit.written.row
        {
            self.session.release();
            if was_committed(self.committer, &self.supervisor, &row.log).await {
                return Ok(after_commit);
            }
            // The turn was written in time, so a smaller one would not help.
            return Err(error.into_outage());
        }
        Err(error)
    }
}

/// Not every input can safely be applied twice, so this finds out, however long that takes.
async fn was_committed(committer: &Committer, supervisor: &Supervisor, row: &OutboxRow) -> bool {
    loop {
        let answer = match committer.store.session().await {
            Ok(mut session) => session.was_committed(row).await,
            Err(error) => Err(error),
        };
        match answer {
            Ok(was_committed) => return was_committed,
            Err(error) => supervisor.note_failure_or_stop(&error.into()),
        }
        sleep(LONGEST_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_turn_is_split_until_the_event_at_fault_can_be_parked() {
        let refused = StoreError::Data("a constraint".into());
        assert_eq!(choose_remedy(&refused, 8, true), Remedy::Split);
        assert_eq!(choose_remedy(&refused, 1, true), Remedy::DeadLetter);
        assert_eq!(choose_remedy(&refused, 1, false), Remedy::Fail);
    }

    #[test]
    fn an_outage_fails_every_input_but_a_timeout_tries_smaller_turns_first() {
        let timed_out = StoreError::TimedOut("no answer".into());
        assert_eq!(
            choose_remedy(&StoreError::Unavailable("down".into()), 8, true),
            Remedy::FailAll
        );
        assert_eq!(choose_remedy(&timed_out, 8, true), Remedy::Split);
        assert_eq!(choose_remedy(&timed_out, 1, true), Remedy::FailAll);
    }

    #[test]
    fn an_input_that_waits_for_a_lock_is_set_aside() {
        assert_eq!(
            choose_remedy(&StoreError::Conflict("locked".into()), 1, true),
            Remedy::SetAside
        );
    }

    #[test]
    fn an_event_for_a_newer_release_is_left_for_that_release() {
        assert_eq!(
            choose_remedy(&StoreError::Newer("format 9".into()), 1, true),
            Remedy::Fail
        );
    }
}
