//! A connection that a busy loop keeps from one transaction to the next.
//!
//! Giving a connection back costs the pool a round trip. But the pool is small and may be shared, so none is kept long.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Session, Store, StoreResult};

const LONGEST_IDLE: Duration = Duration::from_millis(100);
const LONGEST_KEPT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct CachedSession(Option<(Box<dyn Session>, Instant)>);

pub(crate) struct Borrowed<'s> {
    pub session: &'s mut dyn Session,
    pub is_new: bool,
}

impl CachedSession {
    /// The session, and whether it was opened just now.
    pub async fn get(&mut self, store: &dyn Store) -> StoreResult<Borrowed<'_>> {
        self.0.take_if(|(_, since)| since.elapsed() >= LONGEST_KEPT);
        let is_new = self.0.is_none();
        let (session, _) = match &mut self.0 {
            Some(kept) => kept,
            none => none.insert((store.session().await?, Instant::now())),
        };
        Ok(Borrowed {
            session: session.as_mut(),
            is_new,
        })
    }

    pub fn release(&mut self) {
        self.0 = None;
    }

    /// Waits for something other than the store, and gives the connection back if that takes a while.
    pub async fn idle<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let mut wait = std::pin::pin!(wait);
        if self.0.is_some()
            && let Ok(result) = timeout(LONGEST_IDLE, &mut wait).await
        {
            return result;
        }
        self.release();
        wait.await
    }
}
