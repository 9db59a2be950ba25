//! Opens a connection to NATS, and checks the server.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{AuthError, ConnectErrorKind, ConnectOptions, Event, ServerAddr};

use super::credentials::{log_in, unreadable};
use super::link::{Incidents, Link};
use crate::Error;
use crate::ErrorKind;
use crate::config::Nats;

/// The client gives a connection up after three of these with no word from the server.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// Earlier servers skip messages after a loss, or ignore settings that Pavane relies on.
const OLDEST_SERVER: (i64, i64) = (2, 14);

/// Chooses `ring` for TLS, unless the program has chosen already. With two providers linked, rustls would panic.
#[allow(
    deprecated,
    reason = "the other provider needs a C toolchain with CMake; a program can install it first"
)]
pub fn install_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// An error that is [`Error::is_transient`] means that the server is not up yet.
pub(super) async fn connect(nats: &Nats, name: &str) -> Result<Link, Error> {
    install_tls_provider();
    // The URL may hold a password, so no message quotes it.
    let servers: Result<Vec<ServerAddr>, _> =
        nats.url.split(',').map(|url| url.trim().parse()).collect();
    let servers = servers.map_err(|_| {
        Error::new(
            ErrorKind::InvalidSetting,
            "NATS_URL must be like nats://host:4222, with commas between servers",
        )
    })?;
    let service = name.to_owned();
    let incidents = Arc::new(Incidents::new());
    let noted = incidents.clone();
    let options = secured(nats, &servers)?
        .name(name)
        .no_echo()
        // Lets a NATS user be confined to the replies that are its own.
        .custom_inbox_prefix(format!("_INBOX.{name}"))
        .ping_interval(PING_INTERVAL)
        .reconnect_delay_callback(|attempts| Duration::from_millis(50 * attempts.min(20) as u64))
        .event_callback(move |event| {
            noted.note(&event);
            if !matches!(event, Event::Connected | Event::Closed | Event::Draining) {
                tracing::warn!(service, "NATS: {event}");
            }
            async {}
        });
    let place = nats.servers();
    let client = options.connect(servers).await.map_err(|error| match error.kind() {
        ConnectErrorKind::TimedOut if !nats.tls_first => Error::new(ErrorKind::BrokerUnavailable, format!(
            "{place} cannot be reached: {error}. If the server expects TLS before its greeting, set NATS_TLS_FIRST=on"
        )),
        ConnectErrorKind::Io | ConnectErrorKind::Dns | ConnectErrorKind::TimedOut if !is_about_tls(&error) => {
            Error::new(ErrorKind::BrokerUnavailable, format!("{place} cannot be reached: {error}"))
        }
        _ => Error::new(ErrorKind::InvalidSetting, format!("NATS at {place} refused the connection: {error}")),
    })?;
    let (major, minor) = OLDEST_SERVER;
    if !client.is_server_compatible(major, minor, 0) {
        let version = client.server_info().version;
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            format!(
                "NATS at {place} is version {version}, and Pavane needs {major}.{minor} or later"
            ),
        ));
    }
    Ok(Link { client, incidents })
}

fn is_about_tls(error: &async_nats::ConnectError) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    cause
        .and_then(std::io::Error::get_ref)
        .is_some_and(|cause| cause.is::<rustls::Error>())
}

/// Options with the credentials and TLS settings. The client reads the TLS files for each connection by itself.
fn secured(nats: &Nats, servers: &[ServerAddr]) -> Result<ConnectOptions, Error> {
    for (setting, file) in [
        ("NATS_CA", &nats.ca_file),
        ("NATS_CERT", &nats.certificate_file),
        ("NATS_KEY", &nats.key_file),
    ] {
        if let Some(file) = file {
            std::fs::File::open(file).map_err(|error| unreadable(setting, &error))?;
        }
    }
    // A wrong file is refused before any server is tried.
    log_in(nats, servers, &[])?;
    let settings = nats.clone();
    let servers = servers.to_vec();
    let mut options = ConnectOptions::with_auth_callback(move |nonce| {
        std::future::ready(log_in(&settings, &servers, &nonce).map_err(AuthError::new))
    });
    if let Some(file) = &nats.ca_file {
        options = options
            .add_root_certificates(file.clone())
            .require_tls(true);
    }
    if let Some((certificate, key)) = nats.certificate_file.clone().zip(nats.key_file.clone()) {
        options = options
            .add_client_certificate(certificate, key)
            .require_tls(true);
    }
    if nats.tls_first {
        options = options.tls_first();
    }
    Ok(options)
}
