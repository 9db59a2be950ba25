//! Gives each statement on a connection a deadline, and remembers once the connection is of no more use.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::sql_error::SqlErrorClass;
use super::{ANSWER_TIMEOUT, StoreError, StoreResult};
use crate::store::with_causes;

/// The default watches nothing, which suits a database in this process and a connection that is the caller's.
#[derive(Clone, Default)]
pub(super) struct Watchdog {
    breakage: Option<Arc<OnceLock<Breakage>>>,
}

/// Why a connection is of no more use.
pub(super) struct Breakage {
    pub error: StoreError,
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub is_silent: bool,
}

pub(super) fn silence(waited: Duration) -> String {
    format!("the database did not answer for {} s", waited.as_secs())
}

impl Watchdog {
    #[cfg(feature = "postgres")]
    pub fn new() -> Self {
        Self {
            breakage: Some(Arc::default()),
        }
    }

    #[cfg(feature = "postgres")]
    pub fn breakage(&self) -> Option<&Breakage> {
        self.breakage.as_ref()?.get()
    }

    #[cfg(feature = "postgres")]
    pub fn is_watching(&self) -> bool {
        self.breakage.is_some()
    }

    /// Waits for the answer to a statement that is always quick, so that no answer means a silent connection.
    pub async fn run<T>(&self, statement: impl Future<Output = sqlx::Result<T>>) -> StoreResult<T> {
        Ok(self.watch(ANSWER_TIMEOUT, true, statement).await??)
    }

    /// For a statement that may also just be slow. It leaves the database's own error for the caller to sort.
    pub async fn run_within<T>(
        &self,
        limit: Duration,
        statement: impl Future<Output = sqlx::Result<T>>,
    ) -> StoreResult<sqlx::Result<T>> {
        self.watch(limit, false, statement).await
    }

    /// Gives the connection up.
    pub fn abandon(&self, error: StoreError, is_silent: bool) -> StoreError {
        if let Some(breakage) = &self.breakage {
            breakage.get_or_init(|| Breakage {
                error: error.clone(),
                is_silent,
            });
        }
        error
    }

    async fn watch<T>(
        &self,
        limit: Duration,
        is_quick: bool,
        statement: impl Future<Output = sqlx::Result<T>>,
    ) -> StoreResult<sqlx::Result<T>> {
        let Some(breakage) = &self.breakage else {
            return Ok(statement.await);
        };
        if let Some(earlier) = breakage.get() {
            return Err(earlier.error.clone());
        }
        let began = tokio::time::Instant::now();
        let result = tokio::time::timeout_at(began + limit, statement)
            .await
            .map_err(|_| self.abandon(StoreError::TimedOut(silence(limit).into()), is_quick))?;
        if let Err(error) = &result
            && SqlErrorClass::of(error) == SqlErrorClass::Disconnected
        {
            let cause = with_causes(error).into();
            if began.elapsed() >= super::STALLED_TURN_TIMEOUT {
                return Err(self.abandon(StoreError::TimedOut(cause), false));
            }
            self.abandon(StoreError::Unavailable(cause), false);
        }
        Ok(result)
    }
}
