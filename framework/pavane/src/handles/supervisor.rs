//! Runs a task again after it fails, and tells health when it keeps failing.

use std::sync::Arc;
use std::time::Duration;

use super::lifecycle::Lifecycle;
use crate::Error;

/// The pause before something that failed is tried again.
pub(crate) const RETRY: Duration = Duration::from_millis(250);

/// One task's line to the replica's health.
///
/// Dropping it ends the task's stall, since a task that has ended or been given up has not stalled.
pub(crate) struct Supervisor {
    lifecycle: Arc<Lifecycle>,
    name: String,
}

impl Supervisor {
    pub(super) fn new(lifecycle: Arc<Lifecycle>, name: String) -> Self {
        Self { lifecycle, name }
    }

    /// Runs `attempt` until it succeeds, with a short pause after each failure.
    ///
    /// A task that keeps its supervisor afterwards calls [`Self::note_progress`] itself.
    pub async fn supervise<F>(&self, mut attempt: impl FnMut() -> F)
    where
        F: Future<Output = Result<(), Error>>,
    {
        while let Err(error) = attempt().await {
            // Once the replica has started, a stream that is missing or misconfigured is waited
            // for, like a server that is down.
            if matches!(error, Error::Config(_)) && !self.lifecycle.has_started() {
                self.lifecycle.fail(error);
                return;
            }
            self.note_failure_or_stop(&error);
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Takes note that the task has failed. What only a person can put right stops the replica.
    ///
    /// Health shows only failures that follow each other within seconds. So a task that runs less
    /// often has to retry through [`Self::supervise`].
    pub fn note_failure_or_stop(&self, error: &Error) {
        if let Error::Recovery(_) = error {
            self.lifecycle.fail(error.clone());
        } else {
            self.note_setback(error);
        }
    }

    /// Takes note of a failure that the task deals with itself, and that never stops the replica.
    pub fn note_setback(&self, cause: impl std::fmt::Display) {
        self.lifecycle.stalls.note_failure(&self.name, cause);
    }

    /// Takes note that the task works, whatever has failed before.
    pub fn note_progress(&self) {
        self.lifecycle.stalls.clear(&self.name);
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.note_progress();
    }
}
