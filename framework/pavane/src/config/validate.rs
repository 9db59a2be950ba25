//! Checks that the settings fit together, whether variables or a program have set them.

use std::time::Duration;

use pavane_protocol::check_token;

use super::Config;
use crate::model::error::{Error, ErrorKind};

pub(super) fn invalid_setting(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidSetting, message)
}

/// An empty setting is refused, because falling back to the default could start a service on
/// another store, or without its token.
pub(crate) fn empty_setting(name: &str) -> Error {
    invalid_setting(format!(
        "{name} is set but empty: give it a value, or unset it"
    ))
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.check_not_empty()?;
        self.check_names()?;
        self.check_streams()?;
        self.check_http()?;
        self.check_credentials()
    }

    /// A program may fill these in from flags or variables of its own.
    fn check_not_empty(&self) -> Result<(), Error> {
        for (name, text) in [
            ("NATS_URL", Some(self.nats.url.as_str())),
            ("DATABASE_URL", self.database_url.as_deref()),
            ("PAVANE_DATA", self.data.to_str()),
            ("PAVANE_SCHEMA", self.schema.as_deref()),
        ] {
            if text.is_some_and(|text| text.trim().is_empty()) {
                return Err(empty_setting(name));
            }
        }
        Ok(())
    }

    fn check_names(&self) -> Result<(), Error> {
        check_subject_word("PAVANE_NAMESPACE", &self.namespace)?;
        if let Some(domain) = &self.nats.domain {
            check_subject_word("NATS_DOMAIN", domain)?;
        }
        Ok(())
    }

    fn check_streams(&self) -> Result<(), Error> {
        if let Some(replicas) = self.stream_replicas
            && !(1..=5).contains(&replicas)
        {
            return Err(invalid_setting("PAVANE_STREAM_REPLICAS must be 1 to 5"));
        }
        if self.outbox_retention < Duration::from_secs(1) {
            return Err(invalid_setting(
                "PAVANE_OUTBOX_RETENTION must be at least 1s",
            ));
        }
        if self.horizon <= self.outbox_retention {
            return Err(invalid_setting(
                "PAVANE_HORIZON must be longer than PAVANE_OUTBOX_RETENTION, or events that are \
                 put back would be too old to judge",
            ));
        }
        if self.stream_retention < self.outbox_retention {
            return Err(invalid_setting(
                "PAVANE_STREAM_RETENTION must be at least PAVANE_OUTBOX_RETENTION, or expired \
                 events would be put back",
            ));
        }
        Ok(())
    }

    fn check_http(&self) -> Result<(), Error> {
        if self.http.read_timeout.is_zero() {
            return Err(invalid_setting("PAVANE_HTTP_READ_TIMEOUT must be above 0"));
        }
        if self.http.idle_timeout.is_zero() {
            return Err(invalid_setting("PAVANE_HTTP_IDLE_TIMEOUT must be above 0"));
        }
        Ok(())
    }

    fn check_credentials(&self) -> Result<(), Error> {
        let nats = &self.nats;
        if nats.user.is_some() != nats.password.is_some() {
            return Err(invalid_setting("NATS_USER and NATS_PASSWORD go together"));
        }
        if nats.certificate_file.is_some() != nats.key_file.is_some() {
            return Err(invalid_setting("NATS_CERT and NATS_KEY go together"));
        }
        Ok(())
    }
}

/// Checks a setting that becomes one word of a subject.
fn check_subject_word(setting: &str, value: &str) -> Result<(), Error> {
    check_token(value)
        .map_err(|error| invalid_setting(format!("{setting}: {error}")).with_source(error))
}
