//! A service's settings.
//!
//! `environment.rs` reads them from variables, and `validate.rs` checks that they fit together.

mod environment;
mod nats;
#[cfg(test)]
mod tests;
mod validate;

use std::path::PathBuf;
use std::time::Duration;

pub use self::nats::Nats;
pub(crate) use self::validate::empty_setting;
use crate::model::http_limits::HttpLimits;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A service's settings. Each field names the variable that [`Config::from_env`] reads it from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// How to reach NATS.
    pub nats: Nats,
    /// `PAVANE_NAMESPACE`: the first word of every subject. Systems in different namespaces do not
    /// see each other.
    pub namespace: String,
    /// `PAVANE_DATA`: each service keeps its SQLite store in a folder of its name here.
    pub data: PathBuf,
    /// `DATABASE_URL`: a `postgres://` or `sqlite:` URL to use in place of that folder.
    pub database_url: Option<String>,
    /// `PAVANE_SCHEMA`: the PostgreSQL schema of Pavane's tables. If unset, it is the service's
    /// name.
    pub schema: Option<String>,
    /// `PAVANE_DATABASE_CONNECTIONS`: the size of each PostgreSQL pool that Pavane makes. If unset,
    /// a service takes 4 connections, or 12 with SQL handlers, and `Service::pool` lends up to 16
    /// more.
    pub database_connections: Option<u32>,
    /// `PAVANE_CREATE_STREAMS`: if off, streams are only checked, and must already exist.
    pub create_streams: bool,
    /// `PAVANE_STREAM_REPLICAS`: how many replicas each stream has that Pavane creates. If unset, 3
    /// on a cluster and otherwise 1.
    pub stream_replicas: Option<usize>,
    /// `PAVANE_STREAM_RETENTION`: how long an event stream that Pavane creates keeps events.
    pub stream_retention: Duration,
    /// `PAVANE_STREAM_MAX_BYTES`: the size of each stream that Pavane creates. If unset, they have
    /// no limit.
    pub stream_max_bytes: Option<u64>,
    /// `PAVANE_OUTBOX_RETENTION`: how long the store keeps published events, to publish them again
    /// if NATS loses them.
    pub outbox_retention: Duration,
    /// `PAVANE_HORIZON`: how long handled events and settled sagas are remembered. An event that is
    /// older than this is parked, since nobody can tell whether it was handled.
    pub horizon: Duration,
    /// `PAVANE_OVERDUE_AFTER`: how long a saga may stay unsettled after its verdict or deadline
    /// without an alarm.
    pub overdue_after: Duration,
    /// `PAVANE_MAX_OUTBOX`: while this many commits wait to be published, callers are told that the
    /// service is busy.
    pub max_outbox: u64,
    /// `PAVANE_MAX_OPEN_SAGAS`: while this many of its sagas are open, callers who start another
    /// are told that the service is busy.
    pub max_open_sagas: u64,
    /// `PAVANE_JOURNAL`: if off, a lost or outdated store is still noticed, but cannot be rebuilt.
    pub journal: bool,
    /// `PAVANE_DRAIN`: how long a shutdown waits for work in flight.
    pub drain: Duration,
    /// `PAVANE_RESUME`: the code, from a refusal to start, by which a person accepts the loss that
    /// it describes.
    pub resume: Option<String>,
    /// The limits of the HTTP server in front of the service.
    pub http: HttpLimits,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            nats: Nats::local(),
            namespace: "pavane".into(),
            data: "data".into(),
            database_url: None,
            schema: None,
            database_connections: None,
            create_streams: true,
            stream_replicas: None,
            stream_retention: 7 * DAY,
            stream_max_bytes: None,
            outbox_retention: DAY,
            horizon: 8 * DAY,
            overdue_after: Duration::from_secs(60),
            max_outbox: 1_000_000,
            max_open_sagas: 10_000_000,
            journal: true,
            drain: Duration::from_secs(20),
            resume: None,
            http: HttpLimits::default(),
        }
    }
}
