//! Reads the settings from environment variables.

use std::ffi::OsString;
use std::time::Duration;

use pavane_protocol::parse_duration;

use super::Config;
use super::validate::{empty_setting, invalid_setting};
use crate::model::error::Error;

/// Variables that start with one of these are read by Pavane's other programs.
const READ_ELSEWHERE: [&str; 5] = [
    "PAVANE_TRACKER",
    "PAVANE_JAEGER",
    "PAVANE_GATEWAY",
    "PAVANE_CACHE",
    "PAVANE_TEST",
];

/// Whom a variable is meant for.
#[derive(PartialEq)]
enum Owner {
    Pavane,
    AnotherProgram,
}

impl Config {
    /// The defaults, changed by the environment.
    ///
    /// # Errors
    ///
    /// It fails with [`Error::Config`] if a value cannot be read. It also refuses a `PAVANE_`
    /// variable that means nothing, which is likely to be a typo, and a setting that is set but
    /// empty, which is what a missing secret or a broken template leaves behind.
    pub fn from_env() -> Result<Self, Error> {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        Self::from_variables(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    pub(crate) fn from_variables(
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, Error> {
        let mut config = Self::default();
        for (name, value) in variables {
            let value = value.trim();
            match config.set(&name, value) {
                Ok(Owner::AnotherProgram) => {}
                _ if value.is_empty() => return Err(empty_setting(&name)),
                Ok(Owner::Pavane) => {}
                Err(problem) => return Err(invalid_setting(format!("{name} {problem}"))),
            }
        }
        Ok(config)
    }

    /// Applies one variable. An error says what is wrong, in words that follow the variable's name.
    fn set(&mut self, name: &str, value: &str) -> Result<Owner, String> {
        let nats = &mut self.nats;
        match name {
            "NATS_URL" => nats.url = value.into(),
            "NATS_CREDS" => nats.credentials_file = Some(value.into()),
            "NATS_NKEY" => nats.nkey_file = Some(value.into()),
            "NATS_TOKEN" => nats.token = Some(value.into()),
            "NATS_USER" => nats.user = Some(value.into()),
            "NATS_PASSWORD" => nats.password = Some(value.into()),
            "NATS_CA" => nats.ca_file = Some(value.into()),
            "NATS_CERT" => nats.certificate_file = Some(value.into()),
            "NATS_KEY" => nats.key_file = Some(value.into()),
            "NATS_TLS_FIRST" => nats.tls_first = switch(value)?,
            "NATS_DOMAIN" => nats.domain = Some(value.into()),
            "DATABASE_URL" => self.database_url = Some(value.into()),
            "PAVANE_NAMESPACE" => self.namespace = value.into(),
            "PAVANE_DATA" => self.data = value.into(),
            "PAVANE_SCHEMA" => self.schema = Some(value.into()),
            "PAVANE_DATABASE_CONNECTIONS" => self.database_connections = Some(count(value)?),
            "PAVANE_CREATE_STREAMS" => self.create_streams = switch(value)?,
            "PAVANE_STREAM_REPLICAS" => self.stream_replicas = Some(replicas(value)?),
            "PAVANE_STREAM_RETENTION" => self.stream_retention = duration(value)?,
            "PAVANE_STREAM_MAX_BYTES" => self.stream_max_bytes = Some(size(value)?),
            "PAVANE_OUTBOX_RETENTION" => self.outbox_retention = duration(value)?,
            "PAVANE_HORIZON" => self.horizon = duration(value)?,
            "PAVANE_OVERDUE_AFTER" => self.overdue_after = duration(value)?,
            "PAVANE_MAX_OUTBOX" => self.max_outbox = count(value)?.into(),
            "PAVANE_MAX_OPEN_SAGAS" => self.max_open_sagas = count(value)?.into(),
            "PAVANE_JOURNAL" => self.journal = switch(value)?,
            "PAVANE_DRAIN" => self.drain = duration(value)?,
            "PAVANE_RESUME" => self.resume = Some(value.into()),
            "PAVANE_HTTP_MAX_CONNECTIONS" => self.http.max_connections = count(value)? as usize,
            "PAVANE_HTTP_MAX_BYTES" => {
                self.http.max_bytes = size(value)?.try_into().unwrap_or(usize::MAX)
            }
            "PAVANE_HTTP_READ_TIMEOUT" => self.http.read_timeout = duration(value)?,
            "PAVANE_HTTP_IDLE_TIMEOUT" => self.http.idle_timeout = duration(value)?,
            _ => return owner_of_unknown(name),
        }
        Ok(Owner::Pavane)
    }
}

/// Sorts a variable that is not one of a service's settings.
fn owner_of_unknown(name: &str) -> Result<Owner, String> {
    // Kubernetes sets such variables for each of its own services whose name starts with "pavane".
    if name.contains("_PORT") || name.contains("_SERVICE_") {
        return Ok(Owner::AnotherProgram);
    }
    if READ_ELSEWHERE.iter().any(|prefix| name.starts_with(prefix)) {
        return Ok(Owner::Pavane);
    }
    if name.starts_with("PAVANE_") {
        return Err("is not a setting of Pavane".into());
    }
    Ok(Owner::AnotherProgram)
}

fn duration(value: &str) -> Result<Duration, String> {
    parse_duration(value).map_err(|error| format!("is {value:?}: {error}"))
}

fn switch(value: &str) -> Result<bool, String> {
    match value.to_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err(format!("is {value:?}, and must be `on` or `off`")),
    }
}

fn count(value: &str) -> Result<u32, String> {
    match value.replace('_', "").parse() {
        Ok(count @ 1..) => Ok(count),
        _ => Err(format!("is {value:?}, and must be a whole number above 0")),
    }
}

/// The range is checked later, together with a number that a program has set.
fn replicas(value: &str) -> Result<usize, String> {
    value
        .parse()
        .map_err(|_| format!("is {value:?}, and must be 1 to 5"))
}

fn size(value: &str) -> Result<u64, String> {
    match parse_size::parse_size(value) {
        Ok(bytes @ 1..) => Ok(bytes),
        _ => Err(format!(
            "is {value:?}, and must be a size such as 10GiB or 500MB"
        )),
    }
}
