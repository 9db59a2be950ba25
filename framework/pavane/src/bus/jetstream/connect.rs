//! Opens a connection to NATS, and checks the server's version.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{
    AuthError, Client, ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerAddr,
};

use super::credentials::{credentials, unreadable};
use super::link::{ConnectionEvents, Link};
use crate::config::Nats;
use crate::model::error::{Error, ErrorKind};

/// The client gives a connection up after three of these with no word from the server.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// The major and minor version. Earlier servers skip messages after a loss, or ignore settings that
/// Pavane relies on.
const OLDEST_SERVER: (i64, i64) = (2, 14);

/// Chooses `ring` for TLS, unless the program has chosen already. With two providers linked and
/// none chosen, rustls would panic.
#[allow(
    deprecated,
    reason = "the other provider needs a C toolchain with CMake; a program can install it first"
)]
pub fn install_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// An error that is [transient](Error::is_transient) means that the server is not up yet.
pub(super) async fn connect(nats: &Nats, service: &str) -> Result<Link, Error> {
    install_tls_provider();
    let servers = parse_servers(&nats.url)?;
    let events = Arc::new(ConnectionEvents::new());

    let options = secure_options(nats, &servers)?
        .name(service)
        .no_echo()
        // This lets a NATS user be confined to the replies that are its own.
        .custom_inbox_prefix(format!("_INBOX.{service}"))
        .ping_interval(PING_INTERVAL)
        .reconnect_delay_callback(reconnect_delay);
    let client = report_events(options, service, events.clone())
        .connect(servers)
        .await
        .map_err(|error| cannot_connect(nats, error))?;

    check_version(nats, &client)?;
    Ok(Link { client, events })
}

/// The URL may hold a password, so the error neither quotes it nor keeps the parser's error.
fn parse_servers(url: &str) -> Result<Vec<ServerAddr>, Error> {
    let servers: Result<_, _> = url.split(',').map(|url| url.trim().parse()).collect();
    servers.map_err(|_| {
        Error::new(
            ErrorKind::InvalidSetting,
            "NATS_URL must be like nats://host:4222, with commas between servers",
        )
    })
}

/// The pause grows by 50 ms with each attempt, up to a second.
fn reconnect_delay(attempts: usize) -> Duration {
    Duration::from_millis(50 * attempts.min(20) as u64)
}

/// Passes the client's events on to `events`, and logs those that tell of a problem.
fn report_events(
    options: ConnectOptions,
    service: &str,
    events: Arc<ConnectionEvents>,
) -> ConnectOptions {
    let service = service.to_owned();
    options.event_callback(move |event| {
        events.note(&event);
        if !matches!(event, Event::Connected | Event::Closed | Event::Draining) {
            tracing::warn!(service, "NATS: {event}");
        }
        async {}
    })
}

/// Options with the credentials and the TLS settings. The client reads the TLS files anew for each
/// connection.
fn secure_options(nats: &Nats, servers: &[ServerAddr]) -> Result<ConnectOptions, Error> {
    // A wrong file is refused before any server is tried.
    for (setting, file) in [
        ("NATS_CA", &nats.ca_file),
        ("NATS_CERT", &nats.certificate_file),
        ("NATS_KEY", &nats.key_file),
    ] {
        if let Some(file) = file {
            std::fs::File::open(file).map_err(|error| unreadable(setting, error))?;
        }
    }
    credentials(nats, servers, &[])?;

    let settings = nats.clone();
    let servers = servers.to_vec();
    let mut options = ConnectOptions::with_auth_callback(move |nonce| {
        std::future::ready(credentials(&settings, &servers, &nonce).map_err(AuthError::new))
    });

    if let Some(file) = &nats.ca_file {
        options = options
            .add_root_certificates(file.clone())
            .require_tls(true);
    }
    if let (Some(certificate), Some(key)) = (&nats.certificate_file, &nats.key_file) {
        options = options
            .add_client_certificate(certificate.clone(), key.clone())
            .require_tls(true);
    }
    if nats.tls_first {
        options = options.tls_first();
    }
    Ok(options)
}

fn cannot_connect(nats: &Nats, error: ConnectError) -> Error {
    use ConnectErrorKind::{Authentication, AuthorizationViolation, Dns, Io, TimedOut};

    let servers = nats.servers();
    let unreachable = format!("{servers} cannot be reached: {error}");
    let refused = format!("NATS at {servers} refused the connection: {error}");
    let failure = match error.kind() {
        TimedOut if !nats.tls_first => Error::new(
            ErrorKind::BrokerUnavailable,
            format!(
                "{unreachable}. If the server expects TLS before its greeting, set \
                 NATS_TLS_FIRST=on"
            ),
        ),
        Io | Dns | TimedOut if !is_about_tls(&error) => {
            Error::new(ErrorKind::BrokerUnavailable, unreachable)
        }
        Authentication | AuthorizationViolation => Error::new(ErrorKind::AccessDenied, refused),
        _ => Error::new(ErrorKind::InvalidSetting, refused),
    };
    failure.with_source(error)
}

/// rustls's errors reach the client inside an I/O error.
fn is_about_tls(error: &ConnectError) -> bool {
    std::error::Error::source(error)
        .and_then(|cause| cause.downcast_ref::<std::io::Error>())
        .and_then(std::io::Error::get_ref)
        .is_some_and(|cause| cause.is::<rustls::Error>())
}

fn check_version(nats: &Nats, client: &Client) -> Result<(), Error> {
    let (major, minor) = OLDEST_SERVER;
    if client.is_server_compatible(major, minor, 0) {
        return Ok(());
    }

    let servers = nats.servers();
    let version = client.server_info().version;
    Err(Error::new(
        ErrorKind::UnsuitableServer,
        format!(
            "NATS at {servers} is version {version}, and Pavane needs {major}.{minor} or later"
        ),
    ))
}
