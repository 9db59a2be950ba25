//! Takes connections from a pool and gives them back, and drops those that are broken.
//!
//! After a failover, the open connections may be silent or lead to a server that is read-only,
//! while new ones work. So when one connection is found broken, the idle ones are dropped with it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{PgConnection, PgPool, Postgres};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::timeout;

use super::url;
use crate::model::cause::Cause;
use crate::model::throttle::LogThrottle;
use crate::store::watchdog::{Breakage, Watchdog, timed_out};
use crate::store::{ANSWER_TIMEOUT, StoreError, StoreResult};

/// Broken connections are logged at most this often.
const LOG_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Connections {
    pool: PgPool,
    /// What the pool was made from, if Pavane made it.
    url: Option<String>,
    silenced: Notify,
    has_dropped_one: AtomicBool,
    log_throttle: Mutex<LogThrottle>,
}

impl Connections {
    pub fn new(pool: PgPool, url: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            pool,
            url,
            silenced: Notify::new(),
            has_dropped_one: AtomicBool::new(false),
            log_throttle: Mutex::default(),
        })
    }

    pub fn max_connections(&self) -> u32 {
        self.pool.options().get_max_connections()
    }

    /// Completes when a connection is next found to have gone silent.
    pub fn until_silence(&self) -> Notified<'_> {
        self.silenced.notified()
    }

    /// Whether a connection has been found broken since [`Self::forget_dropped`] was last called.
    pub fn has_dropped_one(&self) -> bool {
        self.has_dropped_one.load(Ordering::Relaxed)
    }

    pub fn forget_dropped(&self) {
        self.has_dropped_one.store(false, Ordering::Relaxed);
    }

    /// Takes a connection. Run its statements through `watchdog`, which decides whether it goes
    /// back to the pool.
    pub async fn acquire(self: &Arc<Self>, watchdog: &Watchdog) -> StoreResult<Checkout> {
        let error = match timeout(ANSWER_TIMEOUT, self.pool.acquire()).await {
            Ok(Ok(connection)) => {
                return Ok(Checkout {
                    connection: Some(connection),
                    owner: self.clone(),
                    watchdog: watchdog.clone(),
                });
            }
            Ok(Err(sqlx::Error::PoolTimedOut)) | Err(_) => self.no_connection(),
            Ok(Err(error)) => error.into(),
        };

        // A pool that tests a connection before it hands it out may have been waiting for a silent
        // one.
        self.drop_idle();
        // The password file may have been renewed, and parsing the URL reads it again.
        if let Some(url) = &self.url
            && let Ok(options) = url::parse(url)
        {
            self.pool.set_connect_options(options);
        }
        Err(error)
    }

    fn no_connection(&self) -> StoreError {
        let message = format!(
            "no connection could be had for {} s: the database cannot be reached, or all {} of \
             the pool's are in use",
            ANSWER_TIMEOUT.as_secs(),
            self.max_connections()
        );
        StoreError::Unavailable(Cause::new(message, sqlx::Error::PoolTimedOut))
    }

    fn drop_idle(&self) {
        for _ in 0..self.pool.num_idle() {
            if let Some(connection) = self.pool.try_acquire() {
                discard(connection);
            }
        }
    }

    fn note_broken(&self, breakage: &Breakage) {
        self.has_dropped_one.store(true, Ordering::Relaxed);
        self.drop_idle();
        if breakage.is_silent {
            self.silenced.notify_waiters();
        }

        if self.log_throttle.lock().allows(LOG_PERIOD) {
            tracing::warn!(
                "a connection to PostgreSQL is dropped, and the idle ones with it: {}",
                breakage.error
            );
        }
    }
}

/// Closes a connection without saying goodbye, which a silent server would never answer.
fn discard(connection: PoolConnection<Postgres>) {
    drop(connection.detach());
}

/// A connection that is in use. Dropping it gives the connection back, unless that is broken.
pub(super) struct Checkout {
    /// It is taken out only when the checkout is dropped.
    connection: Option<PoolConnection<Postgres>>,
    owner: Arc<Connections>,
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
            discard(connection);
            self.owner.note_broken(breakage);
            return;
        }

        // The pool pings a connection that comes back, and sets no deadline for that. So a silent
        // connection would keep its place in the pool for ever.
        let returning = connection.return_to_pool();
        let owner = self.owner.clone();
        tokio::spawn(async move {
            if timeout(ANSWER_TIMEOUT, returning).await.is_err() {
                owner.note_broken(&Breakage {
                    error: timed_out(ANSWER_TIMEOUT),
                    is_silent: false,
                });
            }
        });
    }
}
