//! What the API, the pages and the backfill share.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use pavane::admin::Operator;
use pavane::protocol::Name;
use pavane::{CancellationToken, Error, Vitals};
use tokio::sync::Notify;

use crate::api::ServiceDetail;
use crate::db::{Database, Db};
use crate::tables::manifests;

/// How long a service has to report its vitals. A frozen replica must not hold up a page.
const VITALS_TIMEOUT: Duration = Duration::from_millis(700);

pub struct App {
    pub database: Database,
    pub operator: Operator,
    pub jaeger_url: Option<String>,
    pub namespace: String,
    /// Notified whenever a batch of events has been folded into the tables.
    pub changed: Arc<Notify>,
    pub shutdown: CancellationToken,
}

impl App {
    /// Runs each statement by itself, on a connection from the pool.
    pub fn db(&self) -> Db<'_> {
        Db::Pool(&self.database)
    }

    /// Asks the service itself, since the stream does not say who is running. `None` means that no
    /// replica answers in time.
    pub async fn vitals(&self, service: &Name) -> Result<Option<Vitals>, Error> {
        let answer = tokio::time::timeout(VITALS_TIMEOUT, self.operator.vitals(service)).await;
        answer.unwrap_or(Ok(None))
    }

    /// Every service that has announced itself, and how it is now.
    pub async fn services(&self) -> Result<Vec<ServiceDetail>, Error> {
        let manifests = manifests::all(&mut self.db()).await?;
        let details = manifests.into_iter().map(async |(name, manifest)| {
            let (vitals, problem) = match self.vitals(&name).await {
                Ok(vitals) => (vitals, None),
                Err(error) => (None, Some(error.to_string())),
            };
            ServiceDetail {
                name,
                manifest,
                vitals,
                problem,
            }
        });
        Ok(join_all(details).await)
    }
}
