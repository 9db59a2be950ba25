//! Puts a real database behind the simulated network and clock.
//!
//! The database itself is never harmed. A replica crashes, loses its connection or misses the
//! answer to a commit, and the database sees what it would see in production: a transaction that is
//! rolled back, or one that is committed without the replica knowing.

mod pacer;

use std::sync::Arc;

use async_trait::async_trait;

pub(super) use self::pacer::Pacer;
use self::pacer::RequestInFlight;
use super::environment::RandomFault;
use super::hooked_store::{HookedStore, StoreHooks};
use super::memory_store::{Disk, connection_lost, reach_store};
use super::process::{Process, Server};
use crate::store::{Store, StoreResult, Tx};

/// One replica's connection to a real database.
pub(super) struct DatabaseLink {
    pub store: Arc<dyn Store>,
    pub process: Arc<Process>,
    /// The service's simulated disk. It holds no records, but it knows how far the service's clock
    /// has been moved.
    pub disk: Arc<Disk>,
    pub pacer: Arc<Pacer>,
}

impl DatabaseLink {
    /// The store that the replica is given.
    pub fn into_store(self) -> Arc<dyn Store> {
        HookedStore::wrap(self.store.clone(), self)
    }

    /// Makes the store's time follow the simulated clock, which jumps and skips while the
    /// database's own does not.
    fn set_clock(&self) {
        let wanted = self.disk.clock_offset.micros() + self.pacer.skipped_micros();
        let offset = self.store.clock_offset();
        offset.add(wanted - offset.micros());

        // After skipped time, the replica would take the database's clock for one that has fallen
        // behind.
        self.store.clock().believe();
    }

    /// Decides whether a transaction is lost just before its commit.
    ///
    /// The replica never freezes here. Others would wait for its locks, and such a wait takes real
    /// time.
    fn loses_transaction(&self) -> bool {
        let environment = &self.process.environment;
        if environment.should_inject(RandomFault::Crash) {
            self.process.killed.cancel();
            return true;
        }
        self.process.outage(Server::Store).is_some()
            || environment.should_inject(RandomFault::CommitFails)
    }

    /// Runs the faults on the way to or from the database, and fails if the replica dies in them.
    ///
    /// The test may still hold the handle of a replica that was dead before. Its requests meet no
    /// faults.
    async fn pass_through(&self, faults: impl Future<Output = StoreResult<()>>) -> StoreResult<()> {
        let killed = &self.process.killed;
        if killed.is_cancelled() {
            return Ok(());
        }
        match killed.run_until_cancelled(faults).await {
            Some(result) => result,
            None => Err(connection_lost()),
        }
    }
}

#[async_trait]
impl StoreHooks for DatabaseLink {
    type Permit = RequestInFlight;

    async fn before_request(&self) -> StoreResult<RequestInFlight> {
        self.pass_through(reach_store(&self.process)).await?;
        self.set_clock();
        Ok(self.pacer.begin_request())
    }

    async fn commit<'t>(&self, tx: Box<dyn Tx + 't>, request: RequestInFlight) -> StoreResult<()> {
        if self.loses_transaction() {
            return Err(connection_lost());
        }
        tx.commit().await?;
        drop(request);

        self.pass_through(async {
            self.process.fault_point().await;
            let environment = &self.process.environment;
            if environment.should_inject(RandomFault::AnswerLost) {
                return Err(connection_lost());
            }
            Ok(())
        })
        .await
    }
}
