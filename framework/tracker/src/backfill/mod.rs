//! Fills the tables with the parked work and the unsettled sagas that are older than the stream.
//!
//! The tracker reads each event as it comes, so it can only have missed what left the stream while
//! it was not running. This module decides when each service is asked for that.

mod parked;
mod sagas;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use pavane::Error;
use pavane::admin::Unanswered;
use pavane::protocol::{Name, Timestamp};
use tokio::time::{Instant, sleep};

pub use self::sagas::{Refresh, refresh_saga};
use crate::app::App;
use crate::stores::Stores;
use crate::tables::manifests;
use crate::time::now;

/// The time between rounds. It is how soon a service that is new, or has just started, is asked.
const PERIOD: Duration = Duration::from_secs(2);

/// How long a service is left alone that runs, but cannot answer.
const BACKOFF: Duration = Duration::from_secs(30);

/// When a service is asked again.
enum NextAttempt {
    /// When the stream no longer reaches back to the time at which the service last answered.
    WhenStreamStartsAfter(Timestamp),
    At(Instant),
}

impl NextAttempt {
    fn is_due(&self, stream_start: Timestamp, now: Instant) -> bool {
        match *self {
            Self::WhenStreamStartsAfter(answered) => stream_start > answered,
            Self::At(time) => now >= time,
        }
    }
}

/// Why a service's old work was not brought into the tables.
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

pub async fn run(app: Arc<App>) -> Infallible {
    let mut schedule = BTreeMap::new();
    loop {
        sleep(PERIOD).await;
        if let Err(error) = ask_due_services(&app, &mut schedule).await {
            // The fold meets the same outage, and reports it.
            tracing::debug!(%error, "the services' stores were not asked");
        }
    }
}

async fn ask_due_services(
    app: &App,
    schedule: &mut BTreeMap<Name, NextAttempt>,
) -> Result<(), Error> {
    let manifests = manifests::all(&mut app.db()).await?;
    let stores = Stores {
        operator: &app.operator,
        manifests: &manifests,
        stream_start: app.operator.extent().await?.reaches_back_to,
    };

    for service in manifests.keys() {
        if let Some(next) = schedule.get(service)
            && !next.is_due(stores.stream_start, Instant::now())
        {
            continue;
        }

        let asked_at = now();
        let next = match backfill(app, &stores, service).await {
            Ok(()) => NextAttempt::WhenStreamStartsAfter(asked_at),
            Err(Failure::Tables(error)) => return Err(error),
            Err(Failure::Service(Unanswered::NotRunning)) => NextAttempt::At(Instant::now()),
            Err(Failure::Service(problem)) => {
                tracing::info!(
                    %service,
                    %problem,
                    "work that is older than the stream may be missing from the lists"
                );
                NextAttempt::At(Instant::now() + BACKOFF)
            }
        };
        schedule.insert(service.clone(), next);
    }
    Ok(())
}

async fn backfill(app: &App, stores: &Stores<'_>, service: &Name) -> Result<(), Failure> {
    parked::backfill(app, service, stores.stream_start).await?;
    sagas::backfill(app, stores, service).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_that_answered_is_asked_again_only_once_the_stream_has_moved_past_its_answer() {
        let answered = now();
        let next = NextAttempt::WhenStreamStartsAfter(answered);
        assert!(!next.is_due(answered, Instant::now() + BACKOFF));
        assert!(next.is_due(answered + PERIOD, Instant::now()));
    }
}
