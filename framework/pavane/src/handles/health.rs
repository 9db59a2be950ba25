//! Whether a replica makes progress, and if not, why.

use std::sync::Arc;
use std::time::Duration;

use super::database::Database;
use super::lifecycle::Lifecycle;
use super::membership::{LEASE, Membership};
use crate::Error;
use crate::bus::Bus;

/// A replica whose store has neither answered nor failed for this long is stuck, and a restart may
/// help.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// What a replica's probes should say.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Health {
    /// It accepts starts and updates. That takes only the store, so it stays ready while NATS is
    /// down.
    pub ready: bool,
    /// It is running, and a restart would cure nothing.
    pub live: bool,
    /// It is connected to NATS, so its sagas can move.
    pub connected: bool,
    /// What is wrong, if anything is. A replica that is ready may still have work on which it makes
    /// no progress.
    pub problem: Option<String>,
}

/// Puts a replica's [`Health`] together from what it knows already. It asks no server.
pub(crate) struct HealthCheck {
    pub bus: Arc<dyn Bus>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub database: Arc<Database>,
}

#[derive(Default)]
struct Symptoms {
    /// Why the replica has stopped, or else why its last heartbeat failed.
    error: Option<Error>,
    /// How long ago the store last answered a heartbeat, or failed one.
    silence: Duration,
    is_stopping: bool,
    is_killed: bool,
    is_unverified: bool,
    is_disconnected: bool,
    stalls: Vec<String>,
}

impl HealthCheck {
    pub fn check(&self) -> Health {
        let mut symptoms = Symptoms {
            error: self.lifecycle.failure(),
            silence: Duration::ZERO,
            is_stopping: self.lifecycle.is_stopping(),
            is_killed: self.lifecycle.killed.is_cancelled(),
            is_unverified: !self.database.verification.is_verified(),
            is_disconnected: !self.bus.is_connected(),
            stalls: self.lifecycle.stalls.own(),
        };
        if let Some(heartbeat) = self.membership.last_heartbeat() {
            symptoms.silence = heartbeat.at.elapsed();
            symptoms.error = symptoms.error.or(heartbeat.error);
        }
        diagnose(symptoms)
    }
}

fn diagnose(symptoms: Symptoms) -> Health {
    let mut problems = Vec::new();
    if let Some(error) = &symptoms.error {
        problems.push(error.to_string());
    } else if symptoms.is_stopping {
        problems.push("it is shutting down".into());
    } else if symptoms.silence > LEASE {
        problems.push("the store does not answer".into());
    } else if symptoms.is_unverified {
        problems.push("the store is being compared with the stream".into());
    }
    let ready = problems.is_empty();

    if symptoms.is_disconnected {
        // This explains every stall, so those are left out.
        problems.push("NATS cannot be reached".into());
    } else {
        problems.extend(symptoms.stalls);
    }
    Health {
        ready,
        live: !symptoms.is_killed && symptoms.silence < STUCK_AFTER,
        connected: !symptoms.is_disconnected,
        problem: if problems.is_empty() {
            None
        } else {
            Some(problems.join("; "))
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_without_nats_stays_ready_and_blames_only_that() {
        let health = diagnose(Symptoms {
            is_disconnected: true,
            stalls: vec!["the relay makes no progress".into()],
            ..Symptoms::default()
        });
        assert!(health.ready && health.live && !health.connected);
        assert_eq!(health.problem.as_deref(), Some("NATS cannot be reached"));
    }

    #[test]
    fn a_silent_store_ends_readiness_long_before_liveness() {
        let after = |silence| {
            diagnose(Symptoms {
                silence,
                ..Symptoms::default()
            })
        };
        assert!(after(LEASE).ready);
        assert!(!after(2 * LEASE).ready && after(2 * LEASE).live);
        assert!(!after(STUCK_AFTER).live);
    }
}
