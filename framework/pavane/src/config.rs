//! A service's settings, and the environment variables that set them.

use std::path::PathBuf;
use std::time::Duration;

use pavane_protocol::{check_token, parse_duration};

use crate::ErrorKind;
use crate::{Error, HttpLimits};

const HOUR: Duration = Duration::from_secs(3600);
/// Variables that Pavane's other programs read.
const READ_ELSEWHERE: [&str; 5] = [
    "PAVANE_TRACKER",
    "PAVANE_JAEGER",
    "PAVANE_GATEWAY",
    "PAVANE_CACHE",
    "PAVANE_TEST",
];

/// How to reach NATS. Its `Debug` shows no credentials.
#[derive(Clone)]
#[non_exhaustive]
pub struct Nats {
    /// `NATS_URL`: one or more servers, with commas. A user and password may be part of it.
    pub url: String,
    /// `NATS_CREDS`: a credentials file.
    pub credentials_file: Option<PathBuf>,
    /// `NATS_NKEY`: a file that holds an nkey seed.
    pub nkey_file: Option<PathBuf>,
    /// `NATS_TOKEN`.
    pub token: Option<String>,
    /// `NATS_USER`.
    pub user: Option<String>,
    /// `NATS_PASSWORD`.
    pub password: Option<String>,
    /// `NATS_CA`: the certificate that the server's is signed by. Setting it requires TLS.
    pub ca_file: Option<PathBuf>,
    /// `NATS_CERT`: this client's certificate.
    pub certificate_file: Option<PathBuf>,
    /// `NATS_KEY`: the key of that certificate.
    pub key_file: Option<PathBuf>,
    /// `NATS_TLS_FIRST`: the server expects the TLS handshake before it sends its greeting.
    pub tls_first: bool,
    /// `NATS_DOMAIN`: the JetStream domain.
    pub domain: Option<String>,
}

/// A service's settings. Each field names the variable that [`Config::from_env`] reads it from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// How to reach NATS.
    pub nats: Nats,
    /// `PAVANE_NAMESPACE`: the first word of every subject. Systems in different namespaces do not see each other.
    pub namespace: String,
    /// `PAVANE_DATA`: each service keeps its SQLite store in a folder of its name here.
    pub data: PathBuf,
    /// `DATABASE_URL`: a `postgres://` or `sqlite:` URL to use instead.
    pub database_url: Option<String>,
    /// `PAVANE_SCHEMA`: the PostgreSQL schema of Pavane's tables. The service's name if unset.
    pub schema: Option<String>,
    /// `PAVANE_DATABASE_CONNECTIONS`: the size of each PostgreSQL pool that Pavane makes. If unset, a service takes 4
    /// connections, or 12 with SQL handlers, and [`Service::pool`](crate::Service::pool) lends up to 16 more.
    pub database_connections: Option<u32>,
    /// `PAVANE_CREATE_STREAMS`: if off, streams are only checked, and must already exist.
    pub create_streams: bool,
    /// `PAVANE_STREAM_REPLICAS`: of streams that Pavane creates. If unset, 3 on a cluster and otherwise 1.
    pub stream_replicas: Option<usize>,
    /// `PAVANE_STREAM_RETENTION`: how long an event stream that Pavane creates keeps events.
    pub stream_retention: Duration,
    /// `PAVANE_STREAM_MAX_BYTES`: the size of each stream that Pavane creates. If unset, they have no limit.
    pub stream_max_bytes: Option<u64>,
    /// `PAVANE_OUTBOX_RETENTION`: how long the store keeps published events, to put them back if NATS loses them.
    pub outbox_retention: Duration,
    /// `PAVANE_HORIZON`: how long handled events and ended sagas are remembered. Older events are parked.
    pub horizon: Duration,
    /// `PAVANE_OVERDUE_AFTER`: how long a saga may stay unsettled after its verdict or deadline without an alarm.
    pub overdue_after: Duration,
    /// `PAVANE_MAX_OUTBOX`: while this many commits wait to be published, callers are told that the service is busy.
    pub max_outbox: u64,
    /// `PAVANE_MAX_OPEN_SAGAS`: while this many of its sagas are open, new ones are refused likewise.
    pub max_open_sagas: u64,
    /// `PAVANE_JOURNAL`: if off, a lost or outdated store is still noticed, but cannot be rebuilt.
    pub journal: bool,
    /// `PAVANE_DRAIN`: how long a shutdown waits for work in flight.
    pub drain: Duration,
    /// `PAVANE_RESUME`: the code, from a refusal to start, by which a person accepts the loss that it describes.
    pub resume: Option<String>,
    /// The limits of the HTTP server in front of the service.
    pub http: HttpLimits,
}

impl Default for Config {
    fn default() -> Self {
        let (
            credentials_file,
            nkey_file,
            token,
            user,
            password,
            ca_file,
            certificate_file,
            key_file,
            domain,
        ) = Default::default();
        let url = "nats://127.0.0.1:4222".into();
        Self {
            nats: Nats {
                url,
                credentials_file,
                nkey_file,
                token,
                user,
                password,
                ca_file,
                certificate_file,
                key_file,
                tls_first: false,
                domain,
            },
            namespace: "pavane".into(),
            data: "data".into(),
            database_url: None,
            schema: None,
            database_connections: None,
            create_streams: true,
            stream_replicas: None,
            stream_retention: 7 * 24 * HOUR,
            stream_max_bytes: None,
            outbox_retention: 24 * HOUR,
            horizon: 8 * 24 * HOUR,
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

#[derive(PartialEq)]
enum Variable {
    Ours,
    NotOurs,
}

/// Falling back to the default could start a service on another store, or without its token.
pub(crate) fn empty_setting(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        format!("{name} is set but empty: give it a value, or unset it"),
    )
}

impl Config {
    /// The defaults, changed by the environment.
    ///
    /// A `PAVANE_` variable that means nothing is refused, as a likely typo. So is a setting that is set but empty,
    /// which is what a missing secret or a broken template leaves behind.
    pub fn from_env() -> Result<Self, Error> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::from_variables(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    pub(crate) fn from_variables(
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, Error> {
        let mut config = Self::default();
        for (name, value) in variables {
            let value = value.trim();
            let outcome = config.set(&name, value);
            if value.is_empty() && outcome != Ok(Variable::NotOurs) {
                return Err(empty_setting(&name));
            }
            outcome.map_err(|problem| {
                Error::new(ErrorKind::InvalidSetting, format!("{name} {problem}"))
            })?;
        }
        Ok(config)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<Variable, String> {
        let duration = || parse_duration(value).map_err(|error| format!("is {value:?}: {error}"));
        let switch = || match value.to_lowercase().as_str() {
            "on" | "true" | "yes" | "1" => Ok(true),
            "off" | "false" | "no" | "0" => Ok(false),
            _ => Err(format!("is {value:?}, and must be `on` or `off`")),
        };
        let count = || match value.replace('_', "").parse::<u32>() {
            Ok(count @ 1..) => Ok(count),
            _ => Err(format!("is {value:?}, and must be a whole number above 0")),
        };
        let size = || match parse_size::parse_size(value) {
            Ok(bytes @ 1..) => Ok(bytes),
            _ => Err(format!(
                "is {value:?}, and must be a size such as 10GiB or 500MB"
            )),
        };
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
            "NATS_TLS_FIRST" => nats.tls_first = switch()?,
            "NATS_DOMAIN" => nats.domain = Some(value.into()),
            "DATABASE_URL" => self.database_url = Some(value.into()),
            "PAVANE_NAMESPACE" => self.namespace = value.into(),
            "PAVANE_DATA" => self.data = value.into(),
            "PAVANE_SCHEMA" => self.schema = Some(value.into()),
            "PAVANE_DATABASE_CONNECTIONS" => self.database_connections = Some(count()?),
            "PAVANE_CREATE_STREAMS" => self.create_streams = switch()?,
            "PAVANE_STREAM_REPLICAS" => {
                self.stream_replicas = Some(
                    value
                        .parse()
                        .map_err(|_| format!("is {value:?}, and must be 1 to 5"))?,
                );
            }
            "PAVANE_STREAM_RETENTION" => self.stream_retention = duration()?,
            "PAVANE_STREAM_MAX_BYTES" => self.stream_max_bytes = Some(size()?),
            "PAVANE_OUTBOX_RETENTION" => self.outbox_retention = duration()?,
            "PAVANE_HORIZON" => self.horizon = duration()?,
            "PAVANE_OVERDUE_AFTER" => self.overdue_after = duration()?,
            "PAVANE_MAX_OUTBOX" => self.max_outbox = count()?.into(),
            "PAVANE_MAX_OPEN_SAGAS" => self.max_open_sagas = count()?.into(),
            "PAVANE_JOURNAL" => self.journal = switch()?,
            "PAVANE_DRAIN" => self.drain = duration()?,
            "PAVANE_RESUME" => self.resume = Some(value.into()),
            "PAVANE_HTTP_MAX_CONNECTIONS" => self.http.max_connections = count()? as usize,
            "PAVANE_HTTP_MAX_BYTES" => {
                self.http.max_bytes = size()?.try_into().unwrap_or(usize::MAX)
            }
            "PAVANE_HTTP_READ_TIMEOUT" => self.http.read_timeout = duration()?,
            "PAVANE_HTTP_IDLE_TIMEOUT" => self.http.idle_timeout = duration()?,
            // Kubernetes sets such variables for each of its own services whose name starts with "pavane".
            _ if name.contains("_PORT") || name.contains("_SERVICE_") => {
                return Ok(Variable::NotOurs);
            }
            _ if READ_ELSEWHERE.iter().any(|prefix| name.starts_with(prefix)) => {}
            _ if name.starts_with("PAVANE_") => return Err("is not a setting of Pavane".into()),
            _ => return Ok(Variable::NotOurs),
        }
        Ok(Variable::Ours)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |problem: String| Err(Error::new(ErrorKind::InvalidSetting, problem));
        let nats = &self.nats;
        // A program may fill these in from flags or variables of its own.
        let texts = [
            ("NATS_URL", Some(nats.url.as_str())),
            ("DATABASE_URL", self.database_url.as_deref()),
            ("PAVANE_DATA", self.data.to_str()),
            ("PAVANE_SCHEMA", self.schema.as_deref()),
        ];
        for (name, text) in texts {
            if text.is_some_and(|text| text.trim().is_empty()) {
                return Err(empty_setting(name));
            }
        }
        for (name, token) in [
            ("PAVANE_NAMESPACE", Some(&self.namespace)),
            ("NATS_DOMAIN", nats.domain.as_ref()),
        ] {
            token
                .map_or(Ok(()), |token| check_token(token))
                .or_else(|error| refuse(format!("{name}: {error}")))?;
        }
        let problems = [
            (
                self.stream_replicas
                    .is_some_and(|count| !(1..=5).contains(&count)),
                "PAVANE_STREAM_REPLICAS must be 1 to 5",
            ),
            (
                self.outbox_retention < Duration::from_secs(1),
                "PAVANE_OUTBOX_RETENTION must be at least 1s",
            ),
            (
                self.horizon <= self.outbox_retention,
                "PAVANE_HORIZON must be longer than PAVANE_OUTBOX_RETENTION, or events that are put back would be too old to judge",
            ),
            (
                self.stream_retention < self.outbox_retention,
                "PAVANE_STREAM_RETENTION must be at least PAVANE_OUTBOX_RETENTION, or expired events would be put back",
            ),
            (
                self.http.read_timeout.is_zero(),
                "PAVANE_HTTP_READ_TIMEOUT must be above 0",
            ),
            (
                self.http.idle_timeout.is_zero(),
                "PAVANE_HTTP_IDLE_TIMEOUT must be above 0",
            ),
            (
                nats.user.is_some() != nats.password.is_some(),
                "NATS_USER and NATS_PASSWORD go together",
            ),
            (
                nats.certificate_file.is_some() != nats.key_file.is_some(),
                "NATS_CERT and NATS_KEY go together",
            ),
        ];
        problems
            .into_iter()
            .find(|&(found, _)| found)
            .map_or(Ok(()), |(_, problem)| refuse(problem.into()))
    }
}

impl std::fmt::Debug for Nats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Nats")
            .field("servers", &self.servers())
            .finish_non_exhaustive()
    }
}

impl Nats {
    /// The servers' addresses, without any credentials that the URL holds.
    pub fn servers(&self) -> String {
        let hosts = self
            .url
            .split(',')
            .filter_map(|url| url.trim().parse::<async_nats::ServerAddr>().ok());
        Vec::from_iter(hosts.map(|server| format!("{}:{}", server.host(), server.port()))).join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Config, Error> {
        Config::from_variables([(name.into(), value.into())])
            .and_then(|config| config.check().map(|()| config))
    }

    #[test]
    fn a_wrong_setting_is_refused_by_name() {
        let wrong = [
            ("PAVANE_HORIZON", "soon"),
            ("PAVANE_HORIZON", "1h"),
            ("PAVANE_DRAIN", "5M"),
            ("PAVANE_JORNAL", "off"),
            ("PAVANE_JOURNAL", "maybe"),
            ("PAVANE_NAMESPACE", "a.b"),
            ("PAVANE_STREAM_REPLICAS", "7"),
            ("PAVANE_STREAM_RETENTION", "1h"),
            ("PAVANE_STREAM_MAX_BYTES", "lots"),
            ("PAVANE_DATABASE_CONNECTIONS", "0"),
            ("PAVANE_MAX_OUTBOX", "-1"),
            ("NATS_USER", "orders"),
            ("PAVANE_HTTP_MAX_CONNECTIONS", "0"),
            ("PAVANE_HTTP_READ_TIMEOUT", "0s"),
        ];
        for (name, value) in wrong {
            let error = read(name, value)
                .err()
                .unwrap_or_else(|| panic!("{name}={value} was accepted"));
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn a_setting_that_is_set_but_empty_is_refused() {
        let names = [
            "DATABASE_URL",
            "NATS_URL",
            "NATS_CREDS",
            "PAVANE_DATA",
            "PAVANE_HORIZON",
            "PAVANE_TRACKER_TOKEN",
        ];
        for name in names {
            assert_eq!(read(name, "").err(), Some(empty_setting(name)));
            assert_eq!(read(name, " \r\n").err(), Some(empty_setting(name)));
        }
        let from_a_flag = Config {
            database_url: Some(String::new()),
            ..Config::default()
        };
        assert_eq!(from_a_flag.check(), Err(empty_setting("DATABASE_URL")));
    }

    #[test]
    fn other_programs_variables_may_be_empty() {
        for name in ["HTTP_PROXY", "NATS_CONTEXT", "PAVANE_SERVICE_HOST"] {
            assert!(read(name, "").is_ok(), "{name}");
        }
    }

    #[test]
    fn case_and_spacing_do_not_matter() {
        assert!(!read("PAVANE_JOURNAL", " Off\r\n").unwrap().journal);
        assert_eq!(
            read("PAVANE_DRAIN", "5 S").unwrap().drain,
            Duration::from_secs(5)
        );
        for size in ["67108864", "64MiB", " 64 mib"] {
            assert_eq!(
                read("PAVANE_STREAM_MAX_BYTES", size)
                    .unwrap()
                    .stream_max_bytes,
                Some(64 << 20)
            );
        }
    }

    #[test]
    fn debug_output_holds_no_credentials() {
        let config = read("NATS_URL", "nats://orders:hunter2@localhost:4333").unwrap();
        assert_eq!(
            format!("{:?}", config.nats),
            r#"Nats { servers: "localhost:4333", .. }"#
        );
    }
}
