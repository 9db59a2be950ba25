//! Fills the tables with the parked work and the unsettled sagas that are older than the stream.
//!
//! The tracker reads each event as it comes, so it can only have missed what left the stream while it was not running.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use pavane::admin::Unanswered;
use pavane::protocol::{Name, RunId, Status, Timestamp};
use pavane::{Error, Pool, Sql};
use tokio::time::{Instant, sleep, timeout};

use crate::db::{Db, failed, on_schema};
use crate::fold::{self, run_at};
use crate::query::now;
use crate::stores::{Recalled, Stores};
use crate::{App, ParkedItem, Search, owners};

/// How soon a service that has just started, or is newly known, is asked.
const PERIOD: Duration = Duration::from_secs(2);
/// For a service that runs, and cannot answer.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// A frozen replica must not hold up a page for long.
const PAGE_PATIENCE: Duration = Duration::from_secs(2);

/// When a service is asked again.
enum Due {
    /// Once the stream no longer reaches back to its last answer, which is at this time.
    WhenExpired(Timestamp),
    At(Instant),
}

enum Failure {
    Service(Unanswered),
    Tables(Error),
}

impl From<Unanswered> for Failure {
    fn from(problem: Unanswered) -> Self {
        Self::Service(problem)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Tables(error)
    }
}

pub async fn run(app: Arc<App>) -> std::convert::Infallible {
    let mut schedule = BTreeMap::new();
    loop {
        sleep(PERIOD).await;
        if let Err(error) = app.ask_those_due(&mut schedule).await {
            // The fold meets the same outage, and reports it.
            tracing::debug!(%error, "the services' stores were not asked");
        }
    }
}

impl App {
    async fn ask_those_due(&self, schedule: &mut BTreeMap<Name, Due>) -> Result<(), Error> {
        let manifests = self.manifests().await?;
        let before = self.operator.extent().await?.reaches_back_to;
        let stores = Stores {
            operator: &self.operator,
            manifests: &manifests,
            before,
        };
        for service in manifests.keys() {
            match schedule.get(service) {
                Some(&Due::WhenExpired(answered)) if answered >= before => continue,
                Some(&Due::At(time)) if time > Instant::now() => continue,
                _ => {}
            }
            let asked = now();
            let due = match self.backfill(&stores, service).await {
                Ok(()) => Due::WhenExpired(asked),
                Err(Failure::Tables(error)) => return Err(error),
                Err(Failure::Service(Unanswered::NotRunning)) => Due::At(Instant::now()),
                Err(Failure::Service(problem)) => {
                    tracing::info!(%service, %problem, "work that is older than the stream may be missing from the lists");
                    Due::At(Instant::now() + PAUSE_AFTER_FAILURE)
                }
            };
            schedule.insert(service.clone(), due);
        }
        Ok(())
    }

    async fn backfill(&self, stores: &Stores<'_>, service: &Name) -> Result<(), Failure> {
        self.backfill_parked(service, stores.before).await?;
        let mut open = BTreeSet::new();
        let mut after = None;
        loop {
            let (sagas, next) = stores.open_sagas(service, after).await?;
            open.extend(sagas.iter().map(Recalled::run));
            self.adopt(&sagas).await?;
            after = next;
            if after.is_none() {
                break;
            }
        }
        for (kind, _) in owners(stores.manifests)
            .iter()
            .filter(|(_, owner)| **owner == service)
        {
            self.backfill_ends(stores, service, kind, &open).await?;
        }
        Ok(())
    }

    /// Asks how the old sagas ended that the tables have as unsettled, and their owner does not have as `open`.
    async fn backfill_ends(
        &self,
        stores: &Stores<'_>,
        owner: &Name,
        kind: &str,
        open: &BTreeSet<RunId>,
    ) -> Result<(), Failure> {
        for status in [
            Status::Running,
            Status::Completing,
            Status::Compensating,
            Status::NeedsAttention,
        ] {
            let until = stores.before.to_string();
            let mut search = Search {
                kind: kind.into(),
                status: status.as_str().into(),
                until,
                ..Search::default()
            };
            loop {
                let page = self.search(&search).await?;
                for saga in page.sagas.iter().filter(|saga| !open.contains(&saga.run)) {
                    self.adopt(stores.saga(owner, kind, &saga.id).await?.as_slice())
                        .await?;
                }
                let Some(next) = page.next else { break };
                search.cursor = next.to_string();
            }
        }
        Ok(())
    }

    /// Lists what the service parked before the stream's first event, and strikes off what it has released since.
    async fn backfill_parked(&self, service: &Name, before: Timestamp) -> Result<(), Failure> {
        let is_old = |id: uuid::Uuid| id < run_at(before);
        let mut held = BTreeSet::new();
        let mut after = None;
        loop {
            let mut page = self.operator.parked(service, after).await?;
            page.items.retain(|work| is_old(work.id.0));
            held.extend(page.items.iter().map(|work| work.id));
            let items = page
                .items
                .into_iter()
                .map(|work| ParkedItem::from_store(service, work));
            fold::park(&mut self.db(), items.collect()).await?;
            after = page.next.filter(|next| is_old(next.0));
            if after.is_none() {
                break;
            }
        }
        let mut after = None;
        loop {
            let page = self.parked(after).await?;
            let is_released = |item: &&ParkedItem| {
                item.service == service && is_old(item.id.0) && !held.contains(&item.id)
            };
            fold::release(
                &mut self.db(),
                page.parked
                    .iter()
                    .filter(is_released)
                    .map(|item| item.id)
                    .collect(),
            )
            .await?;
            after = page.next.filter(|next| is_old(next.0));
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Brings one saga up to date from the stores, if it is older than the stream. Returns why that could not be done.
    pub async fn backfill_saga(
        &self,
        kind: &str,
        id: &str,
        started: Option<Timestamp>,
    ) -> Result<Option<String>, Error> {
        let manifests = self.manifests().await?;
        let owners = owners(&manifests);
        let Some((kind, owner)) = owners
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(kind))
        else {
            return Ok(None);
        };
        let ask = async {
            let before = self
                .operator
                .extent()
                .await
                .map_err(|error| error.to_string())?
                .reaches_back_to;
            if started.is_some_and(|started| started >= before) {
                return Ok(None);
            }
            let stores = Stores {
                operator: &self.operator,
                manifests: &manifests,
                before,
            };
            stores
                .saga(owner, kind, id)
                .await
                .map_err(|problem| problem.to_string())
        };
        match timeout(PAGE_PATIENCE, ask)
            .await
            .unwrap_or(Err("no answer came in time".into()))
        {
            Ok(saga) => self.adopt(saga.as_slice()).await.map(|()| None),
            Err(problem) => Ok(Some(format!("{owner} could not be asked: {problem}"))),
        }
    }

    async fn adopt(&self, sagas: &[Recalled]) -> Result<(), Error> {
        if sagas.is_empty() {
            return Ok(());
        }
        match &self.pool {
            Pool::Sqlite(pool) => {
                let mut tx = pool.begin_with("BEGIN IMMEDIATE").await.map_err(failed)?;
                fold::adopt(&mut Db::Within(Sql::Sqlite(&mut tx)), sagas).await?;
                tx.commit().await.map_err(failed)
            }
            Pool::Postgres(pool) => {
                let sagas = sagas.to_vec();
                let adopting = on_schema(pool, &self.schema, |connection| {
                    Box::pin(async move {
                        fold::adopt(&mut Db::Within(Sql::Postgres(connection)), &sagas).await
                    })
                });
                adopting.await
            }
            _ => Err(failed("the tracker runs on SQLite or PostgreSQL")),
        }
    }
}
