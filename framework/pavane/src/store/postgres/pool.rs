//! Makes a pool whose connections see the service's schema.

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgConnection, PgPool};
use tokio::sync::OnceCell;

use super::pooler::{self, Pooling};
use super::schema::{quoted, search_path};
use super::url;
use crate::model::error::Error;
use crate::store::ANSWER_TIMEOUT;

/// The server gets back a connection that has had no use for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A pool in which the tables that a user's SQL creates land in the service's schema. It connects
/// when it is first used, and only then finds out whether there is a pooler.
pub(crate) fn pool(url: &str, schema_name: &str, size: u32) -> Result<PgPool, Error> {
    let set_up = SetUp {
        options: url::parse(url)?,
        search_path: search_path(&quoted(schema_name)?),
        pooling: OnceCell::new(),
    };
    Ok(set_up.into_pool(size))
}

/// Replaces an unused pool from [`pool`] with one that need not probe for a pooler, because the
/// store has just done so. `schema` must be quoted.
pub(super) fn with_known_pooling(pool: &PgPool, schema: &str, pooling: Pooling) -> PgPool {
    let set_up = SetUp {
        options: PgConnectOptions::clone(&pool.connect_options()),
        search_path: search_path(schema),
        pooling: OnceCell::from(pooling),
    };
    set_up.into_pool(pool.options().get_max_connections())
}

/// What a pool needs to prepare each new connection.
struct SetUp {
    options: PgConnectOptions,
    search_path: String,
    pooling: OnceCell<Pooling>,
}

impl SetUp {
    fn into_pool(self, size: u32) -> PgPool {
        let options = self.options.clone();
        let set_up = Arc::new(self);
        PgPoolOptions::new()
            .max_connections(size)
            .test_before_acquire(false)
            .acquire_timeout(ANSWER_TIMEOUT)
            .idle_timeout(IDLE_TIMEOUT)
            .after_connect(move |connection, _| {
                let set_up = set_up.clone();
                Box::pin(async move { set_up.prepare(connection).await })
            })
            .connect_lazy_with(options)
    }

    /// Pavane's transactions set the search path themselves. This sets it for the queries of users
    /// who borrow the pool, unless a pooler would let the setting reach its other clients.
    async fn prepare(&self, connection: &mut PgConnection) -> sqlx::Result<()> {
        let probe = || pooler::probe(&self.options);
        if *self.pooling.get_or_try_init(probe).await? == Pooling::Session {
            sqlx::query("SELECT set_config('search_path', $1, false)")
                .bind(&self.search_path)
                .execute(connection)
                .await?;
        }
        Ok(())
    }
}
