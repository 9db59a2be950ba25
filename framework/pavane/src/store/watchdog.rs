//! Gives each statement on a connection a deadline, and remembers when the connection has broken.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{ANSWER_TIMEOUT, STALLED_TURN_TIMEOUT, SqlErrorClass, StoreError, StoreResult};

/// Watches one connection. Its clones watch the same connection.
#[derive(Clone)]
pub(super) struct Watchdog {
    /// `None` if nothing is watched.
    breakage: Option<Arc<OnceLock<Breakage>>>,
}

/// Why a connection is of no more use.
pub(super) struct Breakage {
    /// Every later statement on the connection fails with this error.
    pub error: StoreError,
    /// A quick statement got no answer, so the other connections are likely to be silent too.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub is_silent: bool,
}

/// The error for a statement that got no answer within `limit`.
pub(super) fn timed_out(limit: Duration) -> StoreError {
    let message = format!("the database did not answer for {} s", limit.as_secs());
    StoreError::TimedOut(message.into())
}

impl Watchdog {
    #[cfg(feature = "postgres")]
    pub fn new() -> Self {
        Self {
            breakage: Some(Arc::default()),
        }
    }

    /// A watchdog that sets no deadline. It suits a database in this process, and a connection that
    /// belongs to a caller.
    pub fn disabled() -> Self {
        Self { breakage: None }
    }

    #[cfg(feature = "postgres")]
    pub fn is_enabled(&self) -> bool {
        self.breakage.is_some()
    }

    pub fn breakage(&self) -> Option<&Breakage> {
        self.breakage.as_ref()?.get()
    }

    /// Runs a statement that is always quick, so that no answer means a silent connection.
    pub async fn run<T>(&self, statement: impl Future<Output = sqlx::Result<T>>) -> StoreResult<T> {
        Ok(self
            .watch(ANSWER_TIMEOUT, Speed::Quick, statement)
            .await??)
    }

    /// Runs a statement that may just be slow. The outer error says that the connection is of no
    /// more use. The inner one is the database's refusal, which is left for the caller to sort.
    pub async fn run_within<T>(
        &self,
        limit: Duration,
        statement: impl Future<Output = sqlx::Result<T>>,
    ) -> StoreResult<sqlx::Result<T>> {
        self.watch(limit, Speed::MayBeSlow, statement).await
    }

    /// Gives the connection up, and returns the error again.
    pub fn abandon(&self, error: StoreError) -> StoreError {
        self.note(Breakage {
            error,
            is_silent: false,
        })
    }

    /// Keeps the connection's first breakage.
    fn note(&self, breakage: Breakage) -> StoreError {
        let error = breakage.error.clone();
        if let Some(first) = &self.breakage {
            first.get_or_init(|| breakage);
        }
        error
    }

    async fn watch<T>(
        &self,
        limit: Duration,
        speed: Speed,
        statement: impl Future<Output = sqlx::Result<T>>,
    ) -> StoreResult<sqlx::Result<T>> {
        if self.breakage.is_none() {
            return Ok(statement.await);
        }
        if let Some(earlier) = self.breakage() {
            return Err(earlier.error.clone());
        }

        let began = Instant::now();
        let Ok(result) = timeout_at(began + limit, statement).await else {
            return Err(self.note(Breakage {
                error: timed_out(limit),
                is_silent: speed == Speed::Quick,
            }));
        };

        match result {
            Err(error) if SqlErrorClass::of(&error) == SqlErrorClass::Disconnected => {
                // The server counts a transaction as idle until a whole statement has arrived. So
                // on a slow network, its timeout can end the connection before ours does.
                let error = if began.elapsed() >= STALLED_TURN_TIMEOUT {
                    StoreError::TimedOut(error.into())
                } else {
                    StoreError::Unavailable(error.into())
                };
                Err(self.abandon(error))
            }
            result => Ok(result),
        }
    }
}

/// How soon a healthy database answers a statement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Speed {
    Quick,
    MayBeSlow,
}

#[cfg(all(test, feature = "postgres", feature = "testing"))]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    /// Runs a statement whose connection is reset after this long.
    async fn reset_after(delay: Duration) -> StoreError {
        let statement = async {
            tokio::time::sleep(delay).await;
            Err::<(), _>(sqlx::Error::Io(std::io::ErrorKind::ConnectionReset.into()))
        };
        let limit = Duration::from_secs(60);
        let outcome = Watchdog::new().run_within(limit, statement).await;
        outcome.unwrap_err()
    }

    #[tokio::test(start_paused = true)]
    async fn a_statement_with_no_answer_times_out_and_ends_the_connection() {
        let watchdog = Watchdog::new();

        let error = watchdog.run(pending::<sqlx::Result<()>>()).await;

        assert!(matches!(error, Err(StoreError::TimedOut(_))));
        assert!(watchdog.breakage().unwrap().is_silent);
        assert_eq!(watchdog.run(ready(Ok(()))).await, error);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_statement_that_times_out_does_not_blame_the_other_connections() {
        let watchdog = Watchdog::new();

        let statement = pending::<sqlx::Result<()>>();
        let error = watchdog.run_within(ANSWER_TIMEOUT, statement).await;

        assert!(matches!(error, Err(StoreError::TimedOut(_))));
        assert!(!watchdog.breakage().unwrap().is_silent);
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_connection_is_a_timeout_only_after_the_servers_idle_limit() {
        let at_once = reset_after(Duration::ZERO).await;
        let late = reset_after(STALLED_TURN_TIMEOUT).await;

        assert!(matches!(at_once, StoreError::Unavailable(_)));
        assert!(matches!(late, StoreError::TimedOut(_)));
    }
}
