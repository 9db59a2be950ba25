//! Hands records to turns when they are due: retries, deadlines, timers, lapsed claims and
//! expiries.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use pavane_protocol::Timestamp;
use tokio::time::{Instant, sleep, timeout_at};

use crate::Error;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::supervisor::Supervisor;
use crate::handles::timers::Timers;
use crate::handles::turns::{Ticket, Turns};
use crate::record::key::Key;
use crate::store::Store;
use crate::turn::Input;

const BATCH: usize = 512;
const MAX_UNDER_WAY: usize = 2 * BATCH;
/// The store is read at least this often, to find what a lost note did not announce.
const POLL: Duration = Duration::from_secs(1);
/// An input that takes longer than this, because its handler is slow or its record is locked, holds
/// up no others.
const BATCH_WAIT: Duration = Duration::from_millis(250);

pub(crate) struct Scheduler {
    pub store: Arc<dyn Store>,
    pub turns: Arc<Turns>,
    pub timers: Arc<Timers>,
    pub lifecycle: Arc<Lifecycle>,
}

/// What one read of the store has found.
struct Look {
    now: Timestamp,
    due: Vec<Key>,
    /// When to read again, if nothing is due now.
    next: Timestamp,
}

impl Scheduler {
    pub async fn run(self) {
        let supervisor = self.lifecycle.supervisor("scheduler");
        supervisor.supervise(|| self.schedule(&supervisor)).await;
    }

    async fn schedule(&self, supervisor: &Supervisor) -> Result<(), Error> {
        let mut under_way = UnderWay::default();
        // Most reads find nothing due, so a batch is asked for only once one record is.
        let mut limit = 1;
        while !self.lifecycle.is_stopping() {
            let look = self.look(limit, &under_way.keys).await?;
            if look.due.is_empty() {
                if under_way.keys.is_empty() {
                    supervisor.note_progress();
                }
                self.timers.set_next_look(Some(look.next));
                tokio::select! { biased;
                    Some(result) = under_way.next_result() => result?,
                    () = self.timers.until_woken() => {}
                    () = sleep(look.next.since(look.now)) => {}
                }
                limit = 1;
            } else if limit < BATCH {
                limit = BATCH;
            } else {
                self.hand_over(look.due, &mut under_way).await?;
            }
        }
        Ok(())
    }

    async fn look(&self, limit: usize, under_way: &BTreeSet<Key>) -> Result<Look, Error> {
        self.timers.set_next_look(None);
        let mut session = self.store.session().await?;
        let schedule = session.due(limit + under_way.len()).await?;

        let now = schedule.now;
        let mut look = Look {
            now,
            due: Vec::new(),
            next: now + POLL,
        };
        for record in schedule.records {
            if under_way.contains(&record.key) {
                continue;
            }
            if record.due <= now {
                look.due.push(record.key);
            } else {
                look.next = look.next.min(record.due);
            }
        }
        look.due.truncate(MAX_UNDER_WAY - under_way.len());
        Ok(look)
    }

    async fn hand_over(&self, due: Vec<Key>, under_way: &mut UnderWay) -> Result<(), Error> {
        for key in due {
            let ticket = self.turns.enqueue(Input::Due(key.clone())).await;
            under_way.add(key, ticket);
        }
        let deadline = Instant::now() + BATCH_WAIT;
        while let Ok(Some(result)) = timeout_at(deadline, under_way.next_result()).await {
            result?;
        }
        Ok(())
    }
}

/// The records that have been handed to turns which have not committed yet. The store still shows
/// them as due.
#[derive(Default)]
struct UnderWay {
    keys: BTreeSet<Key>,
    results: FuturesUnordered<BoxFuture<'static, (Key, Result<(), Error>)>>,
}

impl UnderWay {
    fn add(&mut self, key: Key, ticket: Ticket) {
        self.keys.insert(key.clone());
        let result = async move { (key, ticket.committed().await) };
        self.results.push(result.boxed());
    }

    /// Waits for one of them. It gives `None` if there are none.
    async fn next_result(&mut self) -> Option<Result<(), Error>> {
        let (key, result) = self.results.next().await?;
        self.keys.remove(&key);
        Some(result)
    }
}
