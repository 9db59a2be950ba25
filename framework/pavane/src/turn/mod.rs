//! A turn: one database transaction that applies a batch of inputs.
//!
//! ```text
//!  inputs --> route --> agenda --> load the tasks' records
//!                         ^              |
//!                         |              v
//!                         |        apply each task to its state machine   owner/, participant/
//!                         |              |
//!                         |              v
//!                         +------- run the handlers that those call for   job/
//!           new tasks                    |
//!                                        v  when the agenda is empty
//!                          write each changed record, and one outbox row
//! ```
//!
//! Each time round the loop is a *wave*. What one wave leads to within this service, such as a step
//! that reports to its own owner, is applied by the next wave and needs no message.
//!
//! A turn changes nothing but its transaction, so it can be dropped and run again at any point. It
//! spawns nothing and sends nothing. What has to follow its commit is returned as [`AfterCommit`].

mod after_commit;
mod agenda;
pub(crate) mod command;
mod dead_letter;
mod due;
mod effects;
mod execute;
mod factory;
pub(crate) mod gate;
mod horizon;
mod input;
mod job;
mod operator;
mod outgoing;
mod owner;
mod participant;
mod replies;
mod route;
mod sql;
mod state;
mod update;
mod view;

use pavane_protocol::{EventId, Notice, Timestamp};

pub(crate) use self::after_commit::{AfterCommit, ClaimedJob, Commit, OutsideCall};
use self::agenda::Task;
use self::command::{Command, Reply};
pub(crate) use self::factory::{
    FactSource, Facts, StoreFacts, TransactionKind, TurnFactory, TurnOptions,
};
pub(crate) use self::input::{CallResult, Delivery, Input, JobUpdate, Provenance};
pub(crate) use self::job::CLAIM_DURATION;
use self::job::JobRunner;
use self::replies::Caller;
use self::sql::SqlRunner;
pub(crate) use self::sql::answer_hash;
use self::state::TurnState;
pub(crate) use self::view::{Folded, ViewBatch, ViewFailure};
use crate::record::key::Key;
use crate::record::{Origin, Records, Redo, Row};
use crate::store::{Changes, StoreResult, Tx};
use crate::{Call, Error};

/// A turn in progress. [`TurnFactory::begin`] makes one.
///
/// Call [`Self::apply`] and then [`Self::write`], commit the transaction that this returns, and
/// only then act on the [`AfterCommit`]. After any error, drop the turn.
pub(crate) struct Turn<'t> {
    state: TurnState<'t>,
    jobs: JobRunner<'t>,
    kind: TransactionKind,
}

impl<'t> Turn<'t> {
    /// Applies the inputs, and all that they lead to within this service. Each input gets a reply,
    /// in the same order.
    pub async fn apply(&mut self, inputs: &[&Input]) -> StoreResult<()> {
        let state = &mut self.state;
        for input in inputs {
            let caller = state.replies.add_caller();
            match input {
                Input::Event(delivery) => state.router.route(delivery, &mut state.agenda),
                Input::Command(command) => state.agenda.push(Task::Command {
                    command: command.clone(),
                    caller: Some(caller),
                }),
                Input::Due(key) => state.agenda.push(Task::Due(key.clone())),
                Input::Job(key, update) => {
                    state.agenda.push(Task::Job(key.clone(), update.clone()))
                }
                Input::DeadLetter(letter) => state.agenda.push(Task::DeadLetter(letter.clone())),
            }
        }

        while !self.state.agenda.is_empty() {
            self.run_wave().await?;
        }
        self.state
            .horizon
            .save_watermark(&mut self.state.records)
            .await?;

        let now = self.now();
        let expired = inputs.iter().filter(|input| input.is_past_deadline(now));
        self.state.after_commit.expired_events = expired.count();
        Ok(())
    }

    async fn run_wave(&mut self) -> StoreResult<()> {
        let tasks = self.state.agenda.take_tasks();
        let mut keys = Vec::with_capacity(2 * tasks.len());
        for task in &tasks {
            task.add_keys(&mut keys);
        }
        self.state.load(keys).await?;

        for task in tasks {
            run_task(&mut self.state, task).await?;
        }
        self.jobs.run_wave(&mut self.state).await
    }

    /// Folds the first events of a batch into a view, as many as suit one transaction.
    pub async fn fold_view(&mut self, batch: &ViewBatch<'_>) -> StoreResult<Folded> {
        view::fold(&mut self.state, &mut self.jobs.sql, batch).await
    }

    /// Loads records that the caller wants to change in the same transaction.
    pub async fn load(&mut self, keys: Vec<Key>) -> StoreResult<()> {
        self.state.load(keys).await
    }

    pub fn records(&mut self) -> &mut Records<'t> {
        &mut self.state.records
    }

    /// The store's time at the turn's first load.
    pub fn now(&self) -> Timestamp {
        self.state.now()
    }

    /// Publishes a notice that belongs to no saga.
    pub fn publish_notice(&mut self, notice: &Notice) {
        self.state.publish_notice(&Origin::default(), notice);
    }

    /// Sends everything to the store. What is left is to commit the transaction.
    pub async fn write(self) -> StoreResult<(Box<dyn Tx + 't>, AfterCommit)> {
        let mut state = self.state;
        let SqlRunner {
            mut redo,
            replay_guard,
            ..
        } = self.jobs.sql;
        if self.kind == TransactionKind::Callers {
            // The rest of the caller's transaction is in no journal, so a recovery has to report
            // it.
            let origin = Origin::in_saga(state.outgoing.first_saga());
            let call = Call::direct(origin, state.now(), EventId(uuid::Uuid::nil()));
            redo.push(Redo {
                call: call.into(),
                replay: None,
            });
        }

        let row = Row {
            events: state.take_events(),
            redo,
            ..Row::default()
        };
        let row = if state.service.is_passive {
            None
        } else {
            Some(row)
        };
        let written = state.records.write(row, Changes::default()).await?;

        let after_commit = AfterCommit {
            replies: state.replies.into_vec(),
            written,
            _replay_guard: replay_guard,
            ..state.after_commit
        };
        Ok((state.records.tx, after_commit))
    }
}

/// Hands a task, whose records are loaded, to the module that deals with its kind.
async fn run_task(turn: &mut TurnState<'_>, task: Task) -> StoreResult<()> {
    match task {
        Task::Command { command, caller } => {
            let reply = run_command(turn, command, caller).await?;
            if let Some(caller) = caller {
                turn.replies.set(caller, reply);
            }
        }
        Task::Due(key) => due::handle(turn, key)?,
        Task::Job(key, update) => job::update(turn, &key, update).await?,
        Task::Owner(key, message) => owner::receive(turn, &key, message)?,
        Task::Participant(key, message) => participant::receive(turn, &key, message)?,
        Task::Timer(key, timer) => participant::timer::replace(turn, &key, timer)?,
        Task::Operator(request) => operator::handle(turn, request).await?,
        Task::DeadLetter(letter) => dead_letter::park(turn, letter),
        Task::ParkOnce { key, work, error } => {
            participant::failure::park_once(turn, &key, *work, error)
        }
        Task::Delete(key) => turn.records.delete(&key),
    }
    Ok(())
}

/// The outer error ends the turn. The inner one refuses this command alone.
async fn run_command(
    turn: &mut TurnState<'_>,
    command: Command,
    caller: Option<Caller>,
) -> StoreResult<Result<Reply, Error>> {
    let reply = match command {
        Command::Start(start) => owner::start(turn, start, caller)?.map(Reply::Started),
        Command::Cancel(cancel) => Ok(Reply::Cancelled(owner::cancel(turn, cancel)?)),
        Command::Finish(finish) => {
            let answer = participant::finish::accept(turn, finish, caller).await?;
            answer.map(Reply::Finished)
        }
        Command::JoinAsGuest(join) => Ok(Reply::Finished(participant::finish::join(turn, join)?)),
        Command::Update(update) => update::apply(turn, update).await?.map(Reply::Updated),
        Command::RenewClaim(renew) => Ok(Reply::Renewed(job::renew_claim(turn, renew).await?)),
    };
    Ok(reply)
}
