//! What the examples' routes share.

use std::time::Duration;

use pavane::ErrorKind;
use pavane::prelude::*;
use pavane::{Error, MAX_ID_BYTES, SagaHandle};

/// Waits until the saga is settled, or the time is over.
pub async fn settled_within<S: Saga>(wait: Duration, saga: Option<SagaHandle<S>>) {
    if let Some(saga) = saga.filter(|_| !wait.is_zero()) {
        let _ = tokio::time::timeout(wait, saga.settled()).await;
    }
}

/// What was just started can be missing only if a failover has lost it, and then the caller should try again.
pub fn lost_start(error: Error) -> Error {
    match error {
        Error::NotFound(_) => {
            Error::new(ErrorKind::StoreUnavailable, "a failover has lost the start")
        }
        error => error,
    }
}

pub fn require(holds: bool, problem: impl Into<String>) -> Result<(), Error> {
    if holds {
        Ok(())
    } else {
        Err(Error::Invalid(problem.into()))
    }
}

pub fn require_id(name: &str, id: &str) -> Result<(), Error> {
    require(
        (1..=MAX_ID_BYTES).contains(&id.len()),
        format!("{name} must be 1 to {MAX_ID_BYTES} bytes long"),
    )
}

/// The entity, or a 404.
pub async fn found<T: Entity>(service: &Service, key: &str) -> Result<pavane::Versioned<T>, Error> {
    service
        .get(key)
        .await?
        .ok_or_else(|| Error::NotFound(format!("there is no {} {key:?}", T::NAME)))
}

/// How an order or a trip has turned out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Pending,
    Confirmed,
    Cancelled,
}

/// The reason for an abort, given the words for the saga's own rejections.
pub fn reason<S: Saga>(call: &Call, rejection: fn(S::Rejection) -> &'static str) -> Option<String> {
    let reason = match call.aborted_by::<S>()? {
        Abort::Rejected(rejected) => rejection(rejected),
        Abort::Deadline => "deadline",
        _ => "requested",
    };
    Some(reason.into())
}
