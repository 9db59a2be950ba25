//! A replica's life: it starts, runs its tasks, drains and stops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::stalls::Stalls;
use super::supervisor::Supervisor;
use crate::Error;

/// Spawns a replica's tasks, and tells them how far its life has got.
///
/// A replica is *started* once it takes events. It is *stopping* from the moment that a shutdown is
/// asked for, *drained* once its work in flight is done, and *killed* when its tasks have to end.
pub(crate) struct Lifecycle {
    service: Name,
    /// Which of the replica's tasks keep failing.
    pub stalls: Stalls,
    /// No new work is taken once this is cancelled.
    pub stopping: CancellationToken,
    /// Every task ends at once when this is cancelled.
    pub killed: CancellationToken,
    started: CancellationToken,
    is_drained: AtomicBool,
    /// Why the replica stopped by itself.
    failure: Mutex<Option<Error>>,
    tasks: TaskTracker,
    /// The tasks that a shutdown waits for.
    in_flight: TaskTracker,
}

impl Lifecycle {
    pub fn new(service: Name, stopping: CancellationToken, killed: CancellationToken) -> Self {
        Self {
            stalls: Stalls::new(service.clone()),
            service,
            stopping,
            killed,
            started: CancellationToken::new(),
            is_drained: AtomicBool::new(false),
            failure: Mutex::new(None),
            tasks: TaskTracker::new(),
            in_flight: TaskTracker::new(),
        }
    }

    /// Spawns a task that runs until the replica is killed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let killed = self.killed.clone();
        self.tasks.spawn(async move {
            killed.run_until_cancelled_owned(task).await;
        });
    }

    /// Spawns a task that a shutdown waits for.
    pub fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn(self.in_flight.track_future(task));
    }

    /// Gives a task the handle by which it reports failures and progress. Health calls it `name`.
    pub fn supervisor(self: &Arc<Self>, name: impl Into<String>) -> Supervisor {
        Supervisor::new(self.clone(), name.into())
    }

    /// The handlers are recorded and the consumer exists, so the leader's tasks can begin.
    pub fn set_started(&self) {
        self.started.cancel();
    }

    pub fn has_started(&self) -> bool {
        self.started.is_cancelled()
    }

    pub async fn until_started(&self) {
        self.started.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// How many tasks a shutdown would have to wait for.
    #[cfg(feature = "testing")]
    pub fn work_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Waits for the tasks of [`Self::spawn_work`].
    pub async fn until_work_is_done(&self) {
        self.in_flight.close();
        self.in_flight.wait().await;
    }

    pub fn set_drained(&self) {
        self.is_drained.store(true, Ordering::SeqCst);
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained.load(Ordering::SeqCst)
    }

    /// Stops the replica for good, because of something that only a person can put right.
    pub fn fail(&self, error: Error) {
        tracing::error!(service = %self.service, "{error}");
        self.failure.lock().get_or_insert(error);
        self.stopping.cancel();
        self.killed.cancel();
    }

    /// The first error that was given to [`Self::fail`].
    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Waits until every task has ended. An error tells why the replica stopped by itself.
    pub async fn until_stopped(&self) -> Result<(), Error> {
        self.killed.cancelled().await;
        self.tasks.close();
        self.tasks.wait().await;
        match self.failure() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}
