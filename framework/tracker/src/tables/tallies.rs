//! `tracker_tally`: counts and total durations, so that no page has to count runs.
//!
//! Each row belongs to a minute, a kind of saga and a [`Counter`]. Minute 0 counts the sagas as
//! they stand now. Every other minute counts what happened in it.
//!
//! When a run changes, all that it counted for is subtracted, and all that it now counts for is
//! added. So an event that is folded twice counts once.

use std::collections::BTreeMap;
use std::ops::{Add, RangeBounds};
use std::time::Duration;

use pavane::Error;
use pavane::protocol::{Name, Status, Timestamp, TrackedSaga};

use crate::db::Db;
use crate::time::{minute, now};

/// The minute whose rows count the sagas as they stand now.
const CURRENT: i64 = 0;

const AWAITS_PREFIX: &str = "awaits ";

/// What a row counts.
#[derive(Clone, Copy)]
pub enum Counter<'a> {
    /// The sagas that have this status now. In a past minute, those that settled with it, and how
    /// long they took.
    Status(Status),
    /// The sagas that wait for this step now.
    Awaits(&'a str),
    /// The answers of this step in a past minute, and how long after their triggers they came.
    Answered(&'a str),
}

impl Counter<'_> {
    /// Its value in the column `name`.
    fn name(self) -> String {
        match self {
            Self::Status(status) => status.as_str().into(),
            Self::Awaits(step) => format!("{AWAITS_PREFIX}{step}"),
            Self::Answered(step) => format!("step {step}"),
        }
    }
}

/// A count, and the time that the things counted took together.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: i64,
    micros: i64,
}

impl Tally {
    /// `None` if nothing was counted.
    pub fn mean(self) -> Option<Duration> {
        let micros = self.micros.checked_div(self.count)?;
        Some(Duration::from_micros(micros.max(0) as u64))
    }
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            micros: self.micros.saturating_add(other.micros),
        }
    }
}

/// The rows that were read for a page or a search.
pub struct Tallies {
    by_kind: BTreeMap<String, ByCounter>,
}

type ByCounter = BTreeMap<String, ByMinute>;
type ByMinute = BTreeMap<i64, Tally>;

impl Tallies {
    /// Reads the current counts, and the rows of the last `minutes`.
    pub async fn load(db: &mut Db<'_>, minutes: i64) -> Result<Self, Error> {
        let rows = db
            .statement("SELECT * FROM tracker_tally WHERE minute = 0 OR minute > ")
            .bind(minute(now()) - minutes)
            .fetch_all()
            .await?;

        let mut by_kind = BTreeMap::<String, ByCounter>::new();
        for row in rows {
            let tally = Tally {
                count: row.get("count")?,
                micros: row.get("micros")?,
            };
            let by_counter = by_kind.entry(row.get("kind")?).or_default();
            let by_minute = by_counter.entry(row.get("name")?).or_default();
            by_minute.insert(row.get("minute")?, tally);
        }
        Ok(Self { by_kind })
    }

    /// The kinds of saga that have been counted.
    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.by_kind.keys().map(String::as_str)
    }

    /// The steps that some saga of this kind has waited for.
    pub fn awaited_steps(&self, kind: &str) -> impl Iterator<Item = &str> {
        let names = self.by_kind.get(kind).into_iter().flat_map(BTreeMap::keys);
        names.filter_map(|name| name.strip_prefix(AWAITS_PREFIX))
    }

    /// The count as the sagas stand now.
    pub fn current(&self, kind: &str, counter: Counter<'_>) -> i64 {
        self.sum(kind, counter, CURRENT..=CURRENT).count
    }

    /// The sum of all the past minutes that were read.
    pub fn recent(&self, kind: &str, counter: Counter<'_>) -> Tally {
        self.sum(kind, counter, CURRENT + 1..)
    }

    pub fn sum(&self, kind: &str, counter: Counter<'_>, minutes: impl RangeBounds<i64>) -> Tally {
        let by_counter = self.by_kind.get(kind);
        let Some(by_minute) = by_counter.and_then(|counters| counters.get(&counter.name())) else {
            return Tally::default();
        };
        by_minute
            .range(minutes)
            .fold(Tally::default(), |sum, (_, &tally)| sum + tally)
    }
}

/// What one transaction adds to the rows, or subtracts from them.
#[derive(Default)]
pub struct TallyChanges {
    changes: BTreeMap<RowKey, Tally>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey {
    minute: i64,
    kind: Name,
    name: String,
}

impl TallyChanges {
    /// Adds all that a run counts for.
    pub fn add(&mut self, track: &TrackedSaga) {
        self.count(track, 1);
    }

    /// Subtracts all that a run counted for.
    pub fn subtract(&mut self, track: &TrackedSaga) {
        self.count(track, -1);
    }

    fn count(&mut self, track: &TrackedSaga, sign: i64) {
        let mut count_one = |minute: i64, counter: Counter<'_>, took: Duration| {
            let key = RowKey {
                minute,
                kind: track.saga.kind.clone(),
                name: counter.name(),
            };
            let change = Tally {
                count: sign,
                micros: sign * took.as_micros() as i64,
            };
            let sum = self.changes.entry(key).or_default();
            *sum = *sum + change;
        };
        let step_name = |step| track.saga.plan.step(step).name.as_str();
        let status = Counter::Status(track.status());

        count_one(CURRENT, status, Duration::ZERO);
        for step in track.waiting_for().iter() {
            count_one(CURRENT, Counter::Awaits(step_name(step)), Duration::ZERO);
        }
        if let Some(settled) = track.settled_at {
            count_one(minute(settled), status, settled.since(track.started));
        }
        for (&step, &answered) in &track.answered_at {
            let took = answered.since(track.triggered(step).unwrap_or(answered));
            count_one(minute(answered), Counter::Answered(step_name(step)), took);
        }
    }

    pub async fn save(self, db: &mut Db<'_>) -> Result<(), Error> {
        let mut rows = Vec::new();
        for (key, change) in self.changes {
            if change != Tally::default() {
                rows.push([
                    key.minute.into(),
                    key.kind.as_str().into(),
                    key.name.as_str().into(),
                    change.count.into(),
                    change.micros.into(),
                ]);
            }
        }
        let or_add = " ON CONFLICT (minute, kind, name) DO UPDATE \
                      SET count = tracker_tally.count + excluded.count, \
                      micros = tracker_tally.micros + excluded.micros";
        db.run_for_rows("INSERT INTO tracker_tally VALUES ", rows, or_add)
            .await?;
        Ok(())
    }
}

/// Deletes the rows of the minutes before this time that no longer count anything.
pub async fn delete_empty(db: &mut Db<'_>, before: Timestamp) -> Result<(), Error> {
    db.statement("DELETE FROM tracker_tally WHERE minute > 0 AND minute < ")
        .bind(minute(before))
        .push(" AND count = 0")
        .execute()
        .await
}
