//! A passive view of every saga in a namespace, with an HTTP API and live pages.
//!
//! The tracker decides nothing. Sagas settle while it is down, and if its store is deleted it rebuilds the same picture
//! from the stream. It asks the services for the parked work and the unsettled sagas that are older than the stream. An
//! action on its pages only publishes an order, which the service concerned carries out.

#![warn(missing_docs)]

mod api;
mod backfill;
mod db;
mod fold;
mod graph;
mod mask;
mod model;
mod pages;
mod picture;
mod query;
mod stored;
mod stores;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{self, Next};
use pavane::admin::Operator;
use pavane::web::Guard;
use pavane::{CancellationToken, Config, Error, Pool, Service};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};

// For the `pavane` command, which is released along with this crate.
#[doc(hidden)]
pub use crate::{
    db::migration_sql,
    graph::{dot, mermaid, owners, plans},
    model::*,
    query::time_or_age,
    stores::{Recalled, Stores},
};

/// A read holds a saga's events in memory while it draws its answer.
const READS_AT_ONCE: usize = 16;

/// On PostgreSQL, the pages have these besides the connections that folding the stream takes.
const CONNECTIONS_FOR_PAGES: u32 = 4;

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

/// What the routes share.
struct App {
    pool: Pool,
    /// Where its tables are, on PostgreSQL.
    schema: String,
    operator: Operator,
    options: Options,
    namespace: String,
    folded: Arc<Notify>,
    shutdown: CancellationToken,
}

impl Tracker {
    /// Starts to fold the stream. It answers on the listener once it is [served](Self::serve).
    pub async fn start(
        config: Config,
        options: Options,
        listener: TcpListener,
        shutdown: CancellationToken,
    ) -> Result<Self, Error> {
        let guard = Guard::new(&listener, options.token.as_deref(), "PAVANE_TRACKER_TOKEN")?;
        let folded = Arc::new(Notify::new());
        let mut for_pages = config.clone();
        for_pages
            .database_connections
            .get_or_insert(CONNECTIONS_FOR_PAGES);
        let pool = Pool::for_service("tracker", &for_pages)?;
        let fold = fold::SagaFold {
            retention: options.retention,
            folded: folded.clone(),
        };
        let service = Service::builder("tracker", config.clone())
            .passive()
            .set_up(db::set_up(&pool));
        let service = service
            .batch_view("sagas", fold)
            .shutdown(shutdown.clone())
            .spawn()
            .await?;
        let operator = Operator::connect("tracker", &config).await?;
        let schema = config.schema.unwrap_or_else(|| "tracker".into());
        let app = Arc::new(App {
            pool,
            schema,
            operator,
            options,
            namespace: config.namespace,
            folded,
            shutdown,
        });
        let routes = guard.protect(taking_turns(
            api::routes().merge(pages::routes()).with_state(app.clone()),
        ));
        let routes =
            pavane::web::json_errors(routes.merge(pavane::web::probes(vec![service.clone()])));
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
            served = pavane::web::serve_with(self.listener, self.routes, &self.service) => served,
            never = backfill::run(self.app) => match never {},
        }
    }
}

/// Makes reads wait for their turn. The live feed returns at once, so it keeps none.
fn taking_turns(routes: Router) -> Router {
    let turns = Arc::new(Semaphore::new(READS_AT_ONCE));
    routes.layer(middleware::from_fn(move |request: Request, next: Next| {
        let turns = turns.clone();
        async move {
            let _turn = if request.method().is_safe() {
                turns.acquire().await.ok()
            } else {
                None
            };
            next.run(request).await
        }
    }))
}
