//! A simulated database server and its data.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Tables;
use super::locks::Locks;
use crate::store::{Changes, ClockOffset, Location};

/// Is shown the tables after each commit.
type Observer = Box<dyn Fn(&Tables) + Send + Sync>;

#[derive(Default)]
pub(in crate::testing) struct Disk {
    pub tables: Mutex<Tables>,
    /// How far the test has moved the store's clock on.
    pub clock_offset: ClockOffset,
    pub server: Mutex<ServerState>,
    pub observer: Option<Observer>,
    /// Whether transactions run side by side, under `locks`. If not, each takes `writer`.
    pub(super) overlaps: bool,
    pub(super) locks: Arc<Locks>,
    pub(super) writer: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
pub(in crate::testing) struct ServerState {
    address: String,
    pub(super) epoch: i64,
    /// How far the server's clock is ahead. A replica can notice this, which it cannot do with a
    /// [`ClockOffset`].
    pub clock_error: Duration,
    /// How often the server has dropped all of its connections.
    pub(super) restarts: u64,
}

impl Disk {
    pub fn new(address: String, overlaps: bool) -> Self {
        let server = ServerState {
            address,
            ..ServerState::default()
        };
        Self {
            server: Mutex::new(server),
            overlaps,
            ..Self::default()
        }
    }

    /// Puts other data in place, and returns what was there. This ends every session.
    pub fn replace(&self, tables: Tables) -> Tables {
        self.server.lock().restarts += 1;
        self.locks.clear();
        std::mem::replace(&mut self.tables.lock(), tables)
    }

    /// Returns the new epoch, by which replicas can tell that the server has restarted.
    pub fn begin_epoch(&self) -> i64 {
        let mut server = self.server.lock();
        server.epoch += 1;
        server.epoch
    }

    pub(super) fn location(&self) -> Location {
        let server = self.server.lock();
        Location {
            address: server.address.clone(),
            fingerprint: format!("{}/{}", server.address, server.epoch),
        }
    }

    /// Applies all the writes of one transaction.
    pub(super) fn commit(&self, writes: Vec<Changes>) {
        let mut tables = self.tables.lock();
        for changes in writes {
            tables.apply(changes);
        }
        if let Some(observer) = &self.observer {
            observer(&tables);
        }
    }
}
