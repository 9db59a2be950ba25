//! Services, and the operator commands that go to them.

use pavane::Vitals;
use pavane::protocol::{Action, Manifest, Name, Precondition};
use serde::{Deserialize, Serialize};

/// One service, in `GET /api/services`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceDetail {
    /// Its name.
    pub name: Name,
    /// What it handles.
    pub manifest: Manifest,
    /// How it is, unless no replica answers.
    pub vitals: Option<Vitals>,
    /// Why that is not known, if a replica answered with a problem.
    pub problem: Option<String>,
}

/// The body of `POST /api/orders`, which sends one operator command for each action.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandRequest {
    /// Who asks.
    pub by: String,
    /// Their reason.
    pub why: String,
    /// Each service, and what it is asked to do.
    pub actions: Vec<(String, Action)>,
    /// What they saw of the step or the saga that the actions name. An action is refused if that
    /// has changed. A parked item's `job` carries this by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<Precondition>,
}
