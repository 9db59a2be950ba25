//! Turns records that are due into inputs: retries, deadlines, timers, lapsed claims and expiries alike.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout_at};

use crate::Error;
use crate::shared::Shared;
use crate::store::{DueRecord, Schedule};
use crate::turn::input::{Act, Input};

const PART: &str = "scheduler";
const BATCH: usize = 512;
/// Finds what a lost note did not announce.
const POLL: Duration = Duration::from_secs(1);
/// An input that takes longer, because its handler is slow or a record is locked, holds up no others.
const PATIENCE: Duration = Duration::from_millis(250);
const MOST_UNDER_WAY: usize = 2 * BATCH;

pub(crate) async fn run(shared: &Shared) {
    shared
        .lifecycle
        .supervisor(PART)
        .supervise(|| schedule(shared))
        .await;
}

async fn schedule(shared: &Shared) -> Result<(), Error> {
    let mut limit = 1;
    let mut under_way = BTreeSet::new();
    let mut results = FuturesUnordered::new();
    while !shared.lifecycle.is_stopping() {
        // While this is unset every commit with a due time wakes the scheduler, so none slips past the read.
        shared.timers.set_next_look(None);
        let Schedule { now, mut records } = shared
            .database
            .store
            .session()
            .await?
            .due(limit + under_way.len())
            .await?;
        records.retain(|record| !under_way.contains(&record.key));
        let next = records
            .iter()
            .map(|record| record.due)
            .find(|&due| due > now)
            .unwrap_or(now + POLL)
            .min(now + POLL);
        records.retain(|record| record.due <= now);
        records.truncate(MOST_UNDER_WAY - under_way.len());

        if records.is_empty() {
            if under_way.is_empty() {
                shared.lifecycle.stalls.clear(PART);
            }
            shared.timers.set_next_look(Some(next));
            tokio::select! { biased;
                Some((key, result)) = results.next() => {
                    under_way.remove(&key);
                    Result::<_, Error>::map(result, drop)?;
                }
                () = shared.timers.until_woken() => {}
                () = sleep(next.since(now)) => {}
            }
            limit = 1;
        } else if records.len() >= limit && limit < BATCH {
            limit = BATCH;
        } else {
            for DueRecord { key, .. } in records {
                let ticket = shared
                    .turns
                    .enqueue(Input::Task(key.clone(), Act::Due))
                    .await;
                under_way.insert(key.clone());
                results.push(async move { (key, ticket.applied().await) });
            }
            let deadline = Instant::now() + PATIENCE;
            while let Ok(Some((key, result))) = timeout_at(deadline, results.next()).await {
                under_way.remove(&key);
                result?;
            }
        }
    }
    Ok(())
}
