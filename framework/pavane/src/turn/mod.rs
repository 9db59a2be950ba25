//! A turn: inputs are applied in order to records in memory, and all that changed is committed at once.
//!
//! It works in waves. Each wave loads the records that its tasks name, applies the tasks, and then runs the jobs that
//! those records call for. What that leads to within this service makes the next wave.

mod deadline;
mod due;
mod effects;
mod emit;
mod failure;
mod finish;
pub mod gate;
mod held;
mod horizon;
pub mod input;
mod intervene;
mod job;
pub mod lock_plan;
mod operator;
mod owner;
pub mod pace;
pub mod records;
pub mod replay_lock;
mod route;
mod sql;
mod timer;
mod update;
mod view;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pavane_protocol::{Envelope, EventId, Name, RunId, Signal, Timestamp};

pub(crate) use self::horizon::forgotten_up_to;
use self::input::{Act, Input, Reply};
pub(crate) use self::job::CLAIM;
pub(crate) use self::operator::Replays;
use self::records::{Records, Written};
use self::sql::SqlRuns;
pub(crate) use self::sql::answer_hash;

use crate::record::key::Key;
use crate::record::{Redo, Row};
use crate::shared::Shared;
use crate::store::{Changes, StoreResult, Tx};
use crate::tasks::calls::Launch;
use crate::turn::gate::Urgency;

struct Task {
    key: Key,
    act: Act,
    /// Which input waits for the answer.
    asker: Option<usize>,
}

pub(crate) struct Turn<'t> {
    shared: &'t Arc<Shared>,
    pub records: Records<'t>,
    /// No later than the store's clock was read.
    began: tokio::time::Instant,
    /// Set where nothing can be launched after the commit: in a caller's transaction, and during a shutdown.
    pub detached: bool,
    /// Set when the same turn was refused by the database. Its SQL handlers then fail with this, without running.
    pub blame: Option<String>,
    pub sql: SqlRuns,
    /// Events from before this may have been forgotten.
    watermark: Timestamp,
    /// The latest time of an event whose mark this turn deletes.
    forgotten_up_to: Option<Timestamp>,
    tasks: Vec<Task>,
    /// Work that may have something to do, and whether a suspect event touched it.
    touched: Vec<(Key, bool)>,
    /// The first steps of sagas that callers started in this turn, with the caller and the saga's record.
    starting: foldhash::HashMap<Key, (usize, Key)>,
    events: Vec<Arc<Envelope>>,
    /// First steps' settlements, which need no publishing if their sagas end in this turn.
    held_back: Vec<Arc<Envelope>>,
    /// Where in `events` this turn's commits are.
    commits: BTreeMap<RunId, usize>,
    ended: BTreeSet<RunId>,
    forgotten: BTreeMap<Name, Vec<RunId>>,
    pub redo: Vec<Redo>,
    pub after_commit: AfterCommit,
}

/// What follows from a turn once it is committed.
#[derive(Default)]
pub(crate) struct AfterCommit {
    pub replies: Vec<Reply>,
    pub launches: Vec<Launch>,
    /// Jobs that wait for room: each one's handler, record, urgency and size.
    pub queued: Vec<(Name, Key, Urgency, usize)>,
    /// How many of the turn's events belong to sagas that are past their deadline.
    pub expired: usize,
    pub measures: Vec<crate::metrics::Measure>,
    pub written: Written,
    generation: Option<u64>,
    /// Held until the turn has committed.
    replay_lock: Option<tokio::sync::OwnedMutexGuard<()>>,
}

/// What the outcome of a turn rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Commit {
    Wrote(pavane_protocol::Version),
    Read { generation: u64 },
    Nothing,
}

impl AfterCommit {
    pub fn commit(&self) -> Commit {
        match (&self.written.row, self.generation) {
            (Some(row), _) => Commit::Wrote(row.log.id),
            (None, Some(generation)) => Commit::Read { generation },
            (None, None) => Commit::Nothing,
        }
    }
}

impl<'t> Turn<'t> {
    pub fn new(shared: &'t Arc<Shared>, tx: Box<dyn Tx + 't>) -> Self {
        let records = Records::new(tx);
        let mut sql = SqlRuns::default();
        sql.takes_one = !shared.database.store.can_share_turns();
        Self {
            shared,
            records,
            began: tokio::time::Instant::now(),
            detached: shared.lifecycle.is_stopping(),
            blame: None,
            sql,
            watermark: Timestamp::default(),
            forgotten_up_to: None,
            tasks: Vec::new(),
            touched: Vec::new(),
            starting: Default::default(),
            events: Vec::new(),
            held_back: Vec::new(),
            commits: BTreeMap::new(),
            ended: BTreeSet::new(),
            forgotten: BTreeMap::new(),
            redo: Vec::new(),
            after_commit: AfterCommit::default(),
        }
    }

    pub async fn apply(&mut self, inputs: &[&Input]) -> StoreResult<()> {
        self.after_commit.replies.resize(inputs.len(), Reply::Done);
        for (at, input) in inputs.iter().enumerate() {
            match input {
                Input::Event(arrival) => self.route(arrival),
                Input::Task(key, act) => self.tasks.push(Task {
                    key: key.clone(),
                    act: act.clone(),
                    asker: Some(at),
                }),
            }
        }
        self.settle().await?;
        for input in inputs {
            if let Input::Event(arrival) = input
                && arrival
                    .event
                    .saga
                    .as_ref()
                    .and_then(|saga| saga.deadline)
                    .is_some_and(|at| at < self.now())
            {
                self.after_commit.expired += 1;
            }
        }
        Ok(())
    }

    /// Loads records, provided that the store has been compared with the stream since it could last have gone back.
    pub async fn load(&mut self, keys: Vec<Key>) -> StoreResult<()> {
        let is_first = self.records.epoch.is_none();
        self.records.load(keys).await?;
        if is_first {
            self.after_commit.generation = Some(
                self.shared
                    .database
                    .verification
                    .check(self.records.epoch)?,
            );
            let watermark = self.shared.history.watermarks().effective;
            self.watermark = watermark.max(self.now() - self.shared.service.config.horizon);
        }
        Ok(())
    }

    async fn settle(&mut self) -> StoreResult<()> {
        while !(self.tasks.is_empty() && self.touched.is_empty()) {
            let tasks = std::mem::take(&mut self.tasks);
            let mut keys = Vec::with_capacity(2 * tasks.len());
            keys.extend(
                tasks
                    .iter()
                    .flat_map(|task| [Some(task.key.clone()), task.act.second_key()])
                    .flatten(),
            );
            keys.retain(|key| !key.0.is_empty());
            self.load(keys).await?;
            for Task { key, act, asker } in tasks {
                let reply = self.act(&key, act, asker).await?;
                asker
                    .into_iter()
                    .zip([reply])
                    .for_each(|(asker, reply)| self.after_commit.replies[asker] = reply);
            }
            self.run_jobs().await?;
        }
        self.save_watermark().await
    }

    async fn act(&mut self, key: &Key, act: Act, asker: Option<usize>) -> StoreResult<Reply> {
        match act {
            Act::Start(start) => return self.start(key, start, asker),
            Act::Cancel(cancel) => return self.cancel(key, cancel).map(Reply::Cancelled),
            Act::Finish(finishing) => return self.finish(key, finishing, asker.is_some()).await,
            Act::Join(handler, saga, event) => {
                return self.join(key, handler, saga, event).map(Reply::Finished);
            }
            Act::Renew { token, .. } => return self.renew(key, token).await.map(Reply::Renewed),
            Act::Update(update) => return self.update(key, update).await,
            Act::Due => self.due(key)?,
            Act::Report(event, signal) => self.report(key, &event, &signal)?,
            Act::Inherit(commit, origin) => self.inherit(key, commit, origin)?,
            Act::Hear(handler, arrival, signal) => {
                self.hear(key, &handler, &arrival, Some(&signal))?
            }
            Act::Owed(verdict) => self.owed(key, &verdict)?,
            Act::Unused(work, error) => self.park_once(key, *work, error),
            Act::Invite(handler, arrival) => self.hear(key, &handler, &arrival, None)?,
            Act::ChildReady(outputs, origin) => self.child_ready(key, outputs, origin)?,
            Act::ChildDecided {
                decision,
                ended,
                origin,
            } => self.child_decided(key, decision, ended, origin)?,
            Act::Timer(set) => self.set_timer(key, set)?,
            Act::Forget => self.forget(key)?,
            Act::Recall(token) => self.recall(key, token).await?,
            Act::Wake => self.wake(key, None)?,
            Act::Alone(token) => self.wake(key, Some(token))?,
            Act::Return(token, result) => self.call_returned(key, token, *result).await?,
            Act::OperatorCommand(event, order) => self.obey(key, &event, order).await?,
            Act::Hold(held, error) => self.hold(key, &held, error),
        }
        Ok(Reply::Done)
    }

    /// Sends everything to the store. What is left is to commit the transaction.
    pub async fn write(mut self) -> StoreResult<(Box<dyn Tx + 't>, AfterCommit)> {
        self.emit_leftovers();
        let row = Row {
            events: self.events,
            redo: self.redo,
            ..Row::default()
        };
        self.after_commit.written = self
            .records
            .write(
                (!self.shared.service.is_passive).then_some(row),
                Changes::default(),
            )
            .await?;
        Ok((self.records.tx, self.after_commit))
    }

    /// The saga of the first event that the turn emits.
    pub fn first_saga(&self) -> Option<pavane_protocol::SagaRef> {
        self.events.iter().find_map(|event| event.saga.clone())
    }

    fn task(&mut self, key: Key, act: Act) {
        self.tasks.push(Task {
            key,
            act,
            asker: None,
        });
    }

    pub fn now(&self) -> Timestamp {
        self.records.now
    }

    fn mint_id(&mut self) -> EventId {
        EventId(self.records.next_version().uuid(self.shared.random.u64()))
    }
}

impl Act {
    /// Another record that it will need.
    fn second_key(&self) -> Option<Key> {
        match self {
            Self::Update(update) => update.answer.clone(),
            // The verdict that this may bring on would otherwise take a wave of its own to load the first step.
            Self::Report(event, Signal::Succeeded { completing, .. }) if completing.contains(0) => {
                event.saga.as_ref().map(Key::first_step)
            }
            _ => None,
        }
    }
}
