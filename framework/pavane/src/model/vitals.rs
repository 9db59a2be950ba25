//! What a replica answers when it is asked how its service is doing.

use pavane_protocol::Name;
use serde::{Deserialize, Serialize};

use crate::model::error::{Error, ErrorKind};

/// How a service is doing, as one of its replicas reports it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vitals {
    /// Its live replicas.
    pub replicas: Vec<Name>,
    /// The one that holds the lease.
    pub leader: Option<Name>,
    /// Whether its store has been found to match the stream.
    pub ready: bool,
    /// Events that it has yet to handle. `None` if NATS did not say.
    pub lag: Option<u64>,
    /// How long its oldest unpublished commit has waited, in seconds.
    pub outbox_age: f64,
    /// How long its oldest unsettled saga has been open, in seconds. Under 10 s it reads as 0.
    pub oldest_saga_age: f64,
    /// How much work is parked, up to 10,000.
    pub parked: usize,
    /// Each replica that has work on which it makes no progress, with the cause.
    #[serde(default)]
    pub stalls: Vec<(Name, String)>,
}

/// Reads a replica's answer, which is its vitals or the reason why it has none.
pub(crate) fn read_vitals(answer: &[u8]) -> Result<Vitals, Error> {
    match serde_json::from_slice::<Result<Vitals, String>>(answer) {
        Ok(Ok(vitals)) => Ok(vitals),
        Ok(Err(problem)) => {
            let message = format!("a running replica says that {problem}");
            Err(Error::new(ErrorKind::StoreUnavailable, message))
        }
        Err(error) => {
            Err(Error::new(ErrorKind::BrokerUnavailable, error.to_string()).with_source(error))
        }
    }
}
