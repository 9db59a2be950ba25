//! A session that a busy loop keeps from one transaction to the next.
//!
//! Giving a connection back costs the pool a round trip. But the pool is small, and the user may
//! share it, so no connection is kept for long.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Session, Store, StoreResult};

/// A session is given back once the loop has had no use for it for this long.
const MAX_IDLE: Duration = Duration::from_millis(100);
/// A session is given back at this age, however busy the loop is.
const MAX_AGE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct CachedSession(Option<Open>);

struct Open {
    session: Box<dyn Session>,
    since: Instant,
}

/// The session that a [`CachedSession`] holds.
pub(crate) struct Borrowed<'s> {
    pub session: &'s mut dyn Session,
    /// It was taken from the pool just now.
    pub is_new: bool,
}

impl CachedSession {
    pub async fn get(&mut self, store: &dyn Store) -> StoreResult<Borrowed<'_>> {
        self.0.take_if(|open| open.since.elapsed() >= MAX_AGE);

        let is_new = self.0.is_none();
        let open = match &mut self.0 {
            Some(open) => open,
            empty => empty.insert(Open {
                session: store.session().await?,
                since: Instant::now(),
            }),
        };
        Ok(Borrowed {
            session: open.session.as_mut(),
            is_new,
        })
    }

    /// Gives the connection back.
    pub fn release(&mut self) {
        self.0 = None;
    }

    /// Waits for something other than the store, and gives the connection back if that takes a
    /// while.
    pub async fn idle<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let mut wait = pin!(wait);
        if self.0.is_some()
            && let Ok(result) = timeout(MAX_IDLE, &mut wait).await
        {
            return result;
        }

        self.release();
        wait.await
    }
}
