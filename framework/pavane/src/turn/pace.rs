//! How many inputs share a turn, where SQL handlers run in transactions that overlap.
//!
//! Quick handlers share turns, since a commit costs more than they do. Slow ones would hold each other up, so while
//! any is about, each input gets a turn of its own.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use crate::store::SHARED_TURN_LIMIT;

/// Each handler is a subtransaction, and past 64 in one transaction PostgreSQL slows every snapshot down.
pub const MOST_HANDLERS: usize = 60;
const MOST_INPUTS: i64 = 48;
const RUNS_PER_INPUT: i64 = 4;
/// What a turn's handlers may take together.
const BUDGET: Duration = Duration::from_millis(250);
/// How many quick runs it takes to forget a slow one.
const PROBATION: i64 = 1000;

/// Counts the quick runs since the last slower one.
#[derive(Default)]
pub(crate) struct Pace(AtomicI64);

impl Pace {
    pub fn inputs(&self) -> usize {
        (self.0.load(Ordering::Relaxed) / RUNS_PER_INPUT).clamp(1, MOST_INPUTS) as usize
    }

    pub fn note(&self, took: Duration) {
        let fitting = (BUDGET.div_duration_f64(took) as i64).min(MOST_INPUTS);
        self.0.fetch_add(1, Ordering::Relaxed);
        self.0.fetch_min(
            if took >= SHARED_TURN_LIMIT {
                -PROBATION
            } else {
                fitting * RUNS_PER_INPUT
            },
            Ordering::Relaxed,
        );
    }
}
