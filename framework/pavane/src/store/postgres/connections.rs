//! Takes connections from a pool and gives them back, and drops those that are broken.
//!
//! After a failover, the open connections may be silent or lead to a server that is read-only, while new ones work. So
//! when one is found broken, the idle ones are dropped with it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgPoolOptions;
use sqlx::{PgConnection, PgPool, Postgres};
use tokio::sync::{Notify, OnceCell};
use tokio::time::{Instant, timeout};

use super::pooler::{self, Pooling};
use super::schema::quoted;
use super::statements::search_path;
use super::url;
use crate::Error;
use crate::store::watchdog::{Watchdog, silence};
use crate::store::{ANSWER_TIMEOUT, StoreError, StoreResult};

const LOG_PAUSE: Duration = Duration::from_secs(10);
/// The server gets back a connection that has had no use for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A pool in which the tables that a user's SQL creates land in the service's schema.
pub(crate) fn pool(url: &str, schema: &str, size: u32) -> Result<PgPool, Error> {
    let options = url::parse(url)?;
    let path = search_path(&quoted(schema)?);
    let set_up = Arc::new((options.clone(), path, OnceCell::new()));
    let pool = PgPoolOptions::new()
        .max_connections(size)
        .test_before_acquire(false)
        .acquire_timeout(ANSWER_TIMEOUT)
        .idle_timeout(IDLE_TIMEOUT)
        .after_connect(move |connection, _| {
            let set_up = set_up.clone();
            Box::pin(async move {
                let (options, path, pooling) = &*set_up;
                // Pavane's transactions set the path themselves. This is for the queries of users who borrow the pool.
                if *pooling.get_or_try_init(|| pooler::probe(options)).await? == Pooling::Session {
                    sqlx::query("SELECT set_config('search_path', $1, false)")
                        .bind(path)
                        .execute(connection)
                        .await?;
                }
                Ok(())
            })
        });
    Ok(pool.connect_lazy_with(options))
}

pub(super) struct Connections {
    pub pool: PgPool,
    /// What the pool was made from, if Pavane made it.
    url: Option<String>,
    /// Tells all who wait that a connection has gone silent.
    pub silenced: Notify,
    /// Set when a connection is found broken.
    pub has_dropped_one: AtomicBool,
    logged: Mutex<Option<Instant>>,
}

impl Connections {
    pub fn new(pool: PgPool, url: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            pool,
            url,
            silenced: Notify::new(),
            has_dropped_one: false.into(),
            logged: Mutex::default(),
        })
    }

    pub async fn acquire(self: &Arc<Self>, watchdog: &Watchdog) -> StoreResult<Checkout> {
        let error = match timeout(ANSWER_TIMEOUT, self.pool.acquire()).await {
            Ok(Ok(connection)) => {
                return Ok(Checkout {
                    connection: Some(connection),
                    from: self.clone(),
                    watchdog: watchdog.clone(),
                });
            }
            Ok(Err(sqlx::Error::PoolTimedOut)) | Err(_) => StoreError::Unavailable(format!(
                "no connection could be had for {} s: the database cannot be reached, or all {} of the pool's are in use",
                ANSWER_TIMEOUT.as_secs(),
                self.pool.options().get_max_connections()).into()),
            Ok(Err(error)) => error.into(),
        };
        // A pool that tests a connection before it hands it out may have been waiting for a silent one.
        self.drop_idle();
        // The password file may have been renewed.
        if let Some(Ok(options)) = self.url.as_deref().map(url::parse) {
            self.pool.set_connect_options(options);
        }
        Err(error)
    }

    fn drop_idle(&self) {
        for _ in 0..self.pool.num_idle() {
            // A connection that is detached closes without a word, which a silent server would never answer.
            drop(self.pool.try_acquire().map(PoolConnection::detach));
        }
    }

    fn note_broken(&self, cause: &str, is_silent: bool) {
        self.has_dropped_one.store(true, Ordering::Relaxed);
        self.drop_idle();
        if is_silent {
            self.silenced.notify_waiters();
        }
        let mut logged = self.logged.lock();
        if logged.is_none_or(|at| at.elapsed() >= LOG_PAUSE) {
            *logged = Some(Instant::now());
            tracing::warn!(
                "a connection to PostgreSQL is dropped, and the idle ones with it: {cause}"
            );
        }
    }
}

/// A connection that is in use.
pub(super) struct Checkout {
    /// It is taken only when this is dropped.
    connection: Option<PoolConnection<Postgres>>,
    from: Arc<Connections>,
    watchdog: Watchdog,
}

impl Deref for Checkout {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.connection
            .as_ref()
            .expect("a checkout holds its connection")
    }
}

impl DerefMut for Checkout {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.connection
            .as_mut()
            .expect("a checkout holds its connection")
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else {
            return;
        };
        if let Some(breakage) = self.watchdog.breakage() {
            drop(connection.detach());
            return self
                .from
                .note_broken(&breakage.error.to_string(), breakage.is_silent);
        }
        // The pool pings a connection that comes back, with no deadline, so a silent one would keep its place for ever.
        let returning = connection.return_to_pool();
        let from = self.from.clone();
        tokio::spawn(async move {
            if timeout(ANSWER_TIMEOUT, returning).await.is_err() {
                from.note_broken(&silence(ANSWER_TIMEOUT), false);
            }
        });
    }
}
