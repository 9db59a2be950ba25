//! A passive view of every saga in a namespace, with an HTTP API and live pages.
//!
//! The tracker decides nothing. Sagas settle while it is down, and if its store is deleted it
//! rebuilds the same tables from the stream. It asks the services for the parked work and the
//! unsettled sagas that are older than the stream. An action on its pages only publishes an
//! operator command, which the service concerned carries out.
//!
//! [`Tracker`] runs it. The public modules are for other tools, such as the `pavane` command. They
//! use the types of [`pavane::protocol`], and like those may change in any release.

// How the parts fit:
//
//   the stream       -> fold     -+             +-> search -+-> api
//                                 +-> tables -> |           |
//   services' stores -> backfill -+             +-> detail -+-> pages
//
// `tables` has a file for each table, with its statements. `db` runs those on either database, and
// `stored` has the layouts of the blobs in them.

#![warn(missing_docs)]

pub mod api;
mod app;
mod backfill;
mod db;
mod detail;
pub mod flows;
mod fold;
mod graph;
mod pages;
mod search;
mod stored;
pub mod stores;
mod tables;
mod time;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use pavane::admin::Operator;
use pavane::web::{self, Guard};
use pavane::{CancellationToken, Config, Error, Service};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};

use crate::app::App;
use crate::db::Database;
use crate::fold::SagaView;
pub use crate::tables::migration_sql;
pub use crate::time::time_or_age;

/// The name of the tracker's service, and by default of its PostgreSQL schema.
const NAME: &str = "tracker";

/// How many reads are served at once. Each holds a saga's events in memory while it answers.
const READS_AT_ONCE: usize = 16;

/// The tracker's own settings.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Every request but the probes must carry this. It is required on any address but loopback.
    pub token: Option<String>,
    /// Where Jaeger's pages are, for the link from a saga to its trace.
    pub jaeger_url: Option<String>,
    /// How long a settled saga is kept.
    pub retention: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            token: None,
            jaeger_url: None,
            retention: Duration::from_secs(30 * 24 * 3600),
        }
    }
}

/// A running tracker.
pub struct Tracker {
    service: Service,
    listener: TcpListener,
    routes: Router,
    app: Arc<App>,
}

impl Tracker {
    /// Starts to read the stream. It answers on the listener once it is [served](Self::serve).
    ///
    /// It fails as a service's start does, and if the listener's address needs a token that the
    /// options lack.
    pub async fn start(
        config: Config,
        options: Options,
        listener: TcpListener,
        shutdown: CancellationToken,
    ) -> Result<Self, Error> {
        let guard = Guard::new(&listener, options.token.as_deref(), "PAVANE_TRACKER_TOKEN")?;
        let database = Database::new(&config)?;

        let changed = Arc::new(Notify::new());
        let view = SagaView {
            retention: options.retention,
            changed: changed.clone(),
        };
        let service = Service::builder(NAME, config.clone())
            .passive()
            .set_up(tables::set_up_sql(database.dialect()))
            .batch_view("sagas", view)
            .shutdown(shutdown.clone())
            .spawn()
            .await?;

        let app = Arc::new(App {
            database,
            operator: Operator::connect(NAME, &config).await?,
            jaeger_url: options.jaeger_url,
            namespace: config.namespace,
            changed,
            shutdown,
        });

        let reads = Arc::new(Semaphore::new(READS_AT_ONCE));
        let routes = api::routes()
            .merge(pages::routes())
            .with_state(app.clone())
            .layer(middleware::from_fn_with_state(reads, limit_reads));
        let probes = web::probes(vec![service.clone()]);
        let routes = web::json_errors(guard.protect(routes).merge(probes));

        Ok(Self {
            service,
            listener,
            routes,
            app,
        })
    }

    /// Answers requests until the token is cancelled, or the tracker cannot go on.
    pub async fn serve(self) -> Result<(), Error> {
        tokio::select! {
            served = web::serve_with(self.listener, self.routes, &self.service) => served,
            never = backfill::run(self.app) => match never {},
        }
    }
}

/// Makes a read wait for a permit. The live feed's handler returns at once, so it keeps none.
async fn limit_reads(
    State(reads): State<Arc<Semaphore>>,
    request: Request,
    next: Next,
) -> Response {
    if !request.method().is_safe() {
        return next.run(request).await;
    }
    let _permit = reads.acquire().await;
    next.run(request).await
}
