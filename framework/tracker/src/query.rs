//! Reads the tracker's tables.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use pavane::Error;
use pavane::protocol::{Envelope, EventId, Manifest, Name, RunId, Status, Timestamp, TrackedSaga};

use crate::db::{Cell, Db, failed};
use crate::fold::{END, minute, run_at, term};
use crate::{App, ParkedList, SagaList, SagaSummary, Search, ServiceDetail};

const MAX_LIMIT: usize = 1000;
/// A search with more matches than this is quicker by walking the sagas from the newest.
const FEW_MATCHES: i64 = 10_000;
/// A frozen replica must not hold up a page.
const PING_PATIENCE: Duration = Duration::from_millis(700);

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// A count, and the time that the things counted took together.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: i64,
    micros: i64,
}

impl Tally {
    pub fn mean(self) -> Option<Duration> {
        Some(Duration::from_micros(
            self.micros.checked_div(self.count)?.max(0) as u64,
        ))
    }
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            micros: self.micros.saturating_add(other.micros),
        }
    }
}

/// By kind, name and minute.
#[derive(Default)]
pub struct Tallies(pub BTreeMap<String, BTreeMap<String, BTreeMap<i64, Tally>>>);

impl Tallies {
    pub fn sum(&self, kind: &str, name: &str, minutes: impl std::ops::RangeBounds<i64>) -> Tally {
        let by_minute = self.0.get(kind).and_then(|names| names.get(name));
        by_minute
            .map(|each| {
                each.range(minutes)
                    .fold(Tally::default(), |sum, (_, tally)| sum + *tally)
            })
            .unwrap_or_default()
    }

    pub fn current(&self, kind: &str, name: &str) -> i64 {
        self.sum(kind, name, 0..1).count
    }
}

fn optional<T, E>(
    name: &str,
    text: &str,
    expected: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, Error> {
    let text = Some(text.trim()).filter(|text| !text.is_empty());
    text.map(|text| {
        parse(text)
            .map_err(|_| Error::Invalid(format!("{name} is {text:?}, and must be {expected}")))
    })
    .transpose()
}

const TIME_OR_AGE: &str = "a time such as 2030-01-31T08:00:00Z, or an age such as 15m";

/// Reads a time in RFC 3339, or an age.
pub fn time_or_age(text: &str) -> Result<Timestamp, String> {
    let age = |_| pavane::parse_duration(text).map(|age| now() - age);
    text.parse()
        .or_else(age)
        .map_err(|_| format!("expected {TIME_OR_AGE}"))
}

fn time(name: &str, text: &str) -> Result<Option<Timestamp>, Error> {
    optional(name, text, TIME_OR_AGE, time_or_age)
}

impl App {
    pub fn db(&self) -> Db<'_> {
        Db::Pool(&self.pool, &self.schema)
    }

    /// The current counts, and the sums of the last `minutes`.
    pub async fn tallies(&self, minutes: i64) -> Result<Tallies, Error> {
        let (select, mut tallies) = (
            "SELECT * FROM tracker_tally WHERE minute = 0 OR minute > ?",
            Tallies::default(),
        );
        for row in self
            .db()
            .run(select, vec![(minute(now()) - minutes).into()])
            .await?
        {
            let tally = Tally {
                count: row.get(3)?,
                micros: row.get(4)?,
            };
            tallies
                .0
                .entry(row.get(1)?)
                .or_default()
                .entry(row.get(2)?)
                .or_default()
                .insert(row.get(0)?, tally);
        }
        Ok(tallies)
    }

    pub async fn search(&self, search: &Search) -> Result<SagaList, Error> {
        let statuses = Vec::from_iter(Status::ALL.iter().map(|status| status.as_str()));
        let find = |text: &str| {
            statuses
                .iter()
                .copied()
                .find(|word| word.eq_ignore_ascii_case(&text.replace([' ', '-'], "_")))
                .ok_or(())
        };
        let status = optional(
            "status",
            &search.status,
            &format!("one of {}", statuses.join(", ")),
            find,
        )?;
        let within = |text: &str| {
            text.parse()
                .ok()
                .filter(|limit| (1..=MAX_LIMIT).contains(limit))
                .ok_or(())
        };
        let limit = optional("limit", &search.limit, "1 to 1000", within)?.unwrap_or(100);
        let cursor = optional(
            "cursor",
            &search.cursor,
            "the `next` of an earlier answer",
            str::parse::<RunId>,
        )?
        .map(|run| run.0);
        let from = time("since", &search.since)?.map_or(uuid::Uuid::nil(), run_at);
        let until = time("until", &search.until)?
            .map(run_at)
            .into_iter()
            .chain(cursor)
            .min()
            .unwrap_or(uuid::Uuid::max());

        let (mut filter, mut cells) = (
            "run >= ? AND run < ?".to_owned(),
            vec![Cell::from(from), until.into()],
        );
        let (awaits, prefix, mut is_narrow) = (search.awaits.trim(), term(&search.q), false);
        if !prefix.is_empty() {
            let range = vec![
                Cell::from(prefix.clone()),
                [&prefix[..], &[END]].concat().into(),
            ];
            let matches = "SELECT run FROM tracker_term WHERE term >= ? AND term < ?";
            let count = self
                .db()
                .run(
                    &format!("SELECT count(*) FROM ({matches} LIMIT {FEW_MATCHES}) AS few"),
                    range.clone(),
                )
                .await?;
            is_narrow = count[0].get::<i64>(0)? < FEW_MATCHES;
            filter += &if is_narrow {
                format!(" AND run IN ({matches})")
            } else {
                " AND has(terms)".into()
            };
            if !is_narrow {
                cells[1] = self.above_newest_match(&prefix, until).await?.into();
            }
            cells.extend(if is_narrow {
                range
            } else {
                vec![[&[END], &prefix[..]].concat().into()]
            });
        }

        // One short walk of the index for each kind and status that can match.
        let (tallies, mut tracks) = (self.tallies(0).await?, Vec::new());
        let mut floor = from;
        for (kind, names) in tallies.0.iter().filter(|(kind, _)| {
            search.kind.trim().is_empty() || kind.eq_ignore_ascii_case(search.kind.trim())
        }) {
            let (mut filter, mut cells) = (filter.clone(), cells.clone());
            if !awaits.is_empty() {
                let mut steps = names.keys().filter_map(|name| name.strip_prefix("awaits "));
                let Some(step) = steps.find(|step| step.eq_ignore_ascii_case(awaits)) else {
                    continue;
                };
                filter += " AND has(waiting)";
                cells.push([&[END], step.as_bytes(), &[END]].concat().into());
            }
            let can_match = |word: &&&str| {
                status.is_none_or(|status| status == **word)
                    && (awaits.is_empty() || !matches!(**word, "completed" | "compensated"))
            };
            for status in statuses
                .iter()
                .filter(can_match)
                .filter(|status| tallies.current(kind, status) > 0)
            {
                let group = if is_narrow {
                    "kind || '' = ? AND status || '' = ?"
                } else {
                    "kind = ? AND status = ?"
                };
                let select = format!(
                    "SELECT track FROM tracker_run WHERE {filter} AND {group} ORDER BY run DESC LIMIT ?"
                );
                cells[0] = floor.into();
                let rest = [
                    kind.as_str().into(),
                    (*status).into(),
                    (limit as i64 + 1).into(),
                ];
                for row in self
                    .db()
                    .run(&select, cells.iter().cloned().chain(rest).collect())
                    .await?
                {
                    tracks.push(row.decode::<TrackedSaga>(0)?);
                }
                tracks.sort_by_key(|track| std::cmp::Reverse(track.saga.run));
                tracks.truncate(limit + 1);
                floor = tracks.get(limit).map_or(floor, |last| last.saga.run.0);
            }
        }
        let next = (tracks.len() > limit).then(|| tracks[limit - 1].saga.run);
        Ok(SagaList {
            sagas: tracks.iter().take(limit).map(SagaSummary::of).collect(),
            next,
        })
    }

    /// Where a walk for a common prefix should begin, so that it does not cross all the newer sagas without one.
    async fn above_newest_match(
        &self,
        prefix: &[u8],
        until: uuid::Uuid,
    ) -> Result<uuid::Uuid, Error> {
        let recent = "SELECT 1 FROM (SELECT terms FROM tracker_run WHERE run < ? ORDER BY run DESC LIMIT 2000) AS recent WHERE has(terms) LIMIT 1";
        if !self
            .db()
            .run(recent, vec![until.into(), [&[END], prefix].concat().into()])
            .await?
            .is_empty()
        {
            return Ok(until);
        }
        let newest = "SELECT run FROM tracker_term WHERE term >= ? AND term < ? AND run < ? ORDER BY run DESC LIMIT 1";
        let newest = self
            .db()
            .run(
                newest,
                vec![
                    Vec::from(prefix).into(),
                    [prefix, &[END]].concat().into(),
                    until.into(),
                ],
            )
            .await?;
        let newest = newest
            .first()
            .map(|row| uuid::Uuid::from_slice(row.get(0)?).map_err(failed))
            .transpose()?;
        Ok(uuid::Uuid::from_u128(
            newest.map_or(0, |run| run.as_u128() + 1),
        ))
    }

    /// The runs of a saga's id, newest first.
    pub async fn runs(&self, kind: &str, id: &str) -> Result<Vec<TrackedSaga>, Error> {
        let select = "SELECT track FROM tracker_run WHERE run IN (SELECT run FROM tracker_term WHERE term = ?) ORDER BY run DESC";
        let tracks: Result<Vec<TrackedSaga>, _> = self
            .db()
            .run(select, vec![term(id).into()])
            .await?
            .iter()
            .map(|row| row.decode(0))
            .collect();
        Ok(tracks?
            .into_iter()
            .filter(|track| track.saga.id == id && track.saga.kind.eq_ignore_ascii_case(kind))
            .collect())
    }

    pub async fn run(&self, run: RunId) -> Result<Option<TrackedSaga>, Error> {
        self.db()
            .run(
                "SELECT track FROM tracker_run WHERE run = ?",
                vec![run.0.into()],
            )
            .await?
            .first()
            .map(|row| row.decode(0))
            .transpose()
    }

    pub async fn events(&self, track: &TrackedSaga) -> Result<Vec<Envelope>, Error> {
        let mut events = Vec::new();
        for row in self
            .db()
            .run(
                "SELECT events FROM tracker_events WHERE run = ?",
                vec![track.saga.run.0.into()],
            )
            .await?
        {
            events.extend(
                row.decode::<Vec<Envelope>>(0)?
                    .into_iter()
                    .map(|event| Envelope {
                        saga: Some(track.saga.clone()),
                        ..event
                    }),
            );
        }
        Ok(events)
    }

    pub async fn parked(&self, after: Option<EventId>) -> Result<ParkedList, Error> {
        let select =
            "SELECT item FROM tracker_parked WHERE is_open = 1 AND id > ? ORDER BY id LIMIT ?";
        let rows = self
            .db()
            .run(
                select,
                vec![
                    after.map(|id| id.0).unwrap_or_default().into(),
                    (MAX_LIMIT as i64 + 1).into(),
                ],
            )
            .await?;
        let parked: Vec<crate::ParkedItem> = rows
            .iter()
            .take(MAX_LIMIT)
            .map(|row| row.decode(0))
            .collect::<Result<_, _>>()?;
        Ok(ParkedList {
            next: parked
                .last()
                .map(|last| last.id)
                .filter(|_| rows.len() > MAX_LIMIT),
            parked,
        })
    }

    /// The parked work under this id, unless it has been released.
    pub async fn parked_item(&self, id: EventId) -> Result<Option<crate::ParkedItem>, Error> {
        let select = "SELECT item FROM tracker_parked WHERE is_open = 1 AND id = ?";
        self.db()
            .run(select, vec![id.0.into()])
            .await?
            .first()
            .map(|row| row.decode(0))
            .transpose()
    }

    pub async fn manifests(&self) -> Result<BTreeMap<Name, Manifest>, Error> {
        let rows = self
            .db()
            .run("SELECT name, manifest FROM tracker_service", Vec::new())
            .await?;
        rows.iter()
            .map(|row| Ok((Name::from_utf8_lossy(row.get(0)?), row.decode(1)?)))
            .collect()
    }

    /// Asks the service itself, since the stream does not say who is running.
    pub async fn service(&self, name: Name, manifest: Manifest) -> ServiceDetail {
        let asked = tokio::time::timeout(PING_PATIENCE, self.operator.vitals(&name))
            .await
            .unwrap_or(Ok(None));
        ServiceDetail {
            name,
            manifest,
            problem: asked.as_ref().err().map(ToString::to_string),
            vitals: asked.ok().flatten(),
        }
    }

    pub async fn services(&self) -> Result<Vec<ServiceDetail>, Error> {
        Ok(futures_util::future::join_all(
            self.manifests()
                .await?
                .into_iter()
                .map(|(name, manifest)| self.service(name, manifest)),
        )
        .await)
    }
}
