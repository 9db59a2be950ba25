//! How many inputs share a turn, where SQL handlers run in transactions that overlap.
//!
//! Quick handlers share turns, since a commit costs more than they do. Slow ones would hold each
//! other up, so while any is about, each input gets a turn of its own.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use crate::store::SHARED_TURN_LIMIT;

const MAX_INPUTS: i64 = 48;
/// It takes this many quick runs to earn a place for one more input.
const RUNS_PER_INPUT: i64 = 4;
/// What a turn's handlers may take together.
const BUDGET: Duration = Duration::from_millis(250);
/// How many quick runs it takes to make up for one that outlasted a shared turn.
const PENALTY: i64 = 1000;

#[derive(Default)]
pub(in crate::turn) struct Pace {
    /// Each run adds one, and then cuts it down to what runs of that length allow.
    credit: AtomicI64,
}

impl Pace {
    pub fn inputs(&self) -> usize {
        let earned = self.credit.load(Ordering::Relaxed) / RUNS_PER_INPUT;
        earned.clamp(1, MAX_INPUTS) as usize
    }

    pub fn note_run(&self, took: Duration) {
        let ceiling = if took >= SHARED_TURN_LIMIT {
            -PENALTY
        } else {
            let inputs_within_budget = BUDGET.div_duration_f64(took) as i64;
            inputs_within_budget.min(MAX_INPUTS) * RUNS_PER_INPUT
        };
        self.credit.fetch_add(1, Ordering::Relaxed);
        self.credit.fetch_min(ceiling, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(pace: &Pace, times: i64, took: Duration) {
        for _ in 0..times {
            pace.note_run(took);
        }
    }

    #[test]
    fn a_turn_takes_as_many_inputs_as_fit_its_budget() {
        let pace = Pace::default();
        assert_eq!(pace.inputs(), 1);
        run(&pace, 1000, Duration::from_millis(1));
        assert_eq!(pace.inputs(), 48);
        run(&pace, 1, Duration::from_millis(50));
        assert_eq!(pace.inputs(), 5);
    }

    #[test]
    fn one_slow_handler_ends_sharing_for_a_long_while() {
        let pace = Pace::default();
        run(&pace, 1, SHARED_TURN_LIMIT);
        run(&pace, PENALTY, Duration::from_millis(1));
        assert_eq!(pace.inputs(), 1);
        run(&pace, 2 * RUNS_PER_INPUT, Duration::from_millis(1));
        assert_eq!(pace.inputs(), 2);
    }
}
