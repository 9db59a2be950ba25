//! Opens a connection to NATS, and checks the server.

use std::time::Duration;

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use percent_encoding::percent_decode_str;

use crate::Error;
use crate::config::Nats;

/// Earlier servers skip messages after a loss, or ignore settings that Pavane relies on.
const OLDEST_SERVER: (i64, i64) = (2, 14);

/// Chooses `ring` for TLS, unless the program has chosen already. With two providers linked, rustls would panic.
#[allow(deprecated, reason = "the other provider needs a C toolchain with CMake; a program can install it first")]
pub fn install_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// An error that is [`Error::is_transient`] means that the server is not up yet.
pub(crate) async fn connect(nats: &Nats, name: &str) -> Result<Client, Error> {
    install_tls_provider();
    // The URL may hold a password, so no message quotes it.
    let servers: Result<Vec<ServerAddr>, _> = nats.url.split(',').map(|url| url.trim().parse()).collect();
    let servers = servers
        .map_err(|_| Error::Config("NATS_URL must be like nats://host:4222, with commas between servers".into()))?;
    let service = name.to_owned();
    let options = credentials(nats, &servers)
        .await?
        .name(name)
        .no_echo()
        // Lets a NATS user be confined to the replies that are its own.
        .custom_inbox_prefix(format!("_INBOX.{name}"))
        .ping_interval(Duration::from_secs(5))
        .reconnect_delay_callback(|attempts| Duration::from_millis(50 * attempts.min(20) as u64))
        .event_callback(move |event| {
            if !matches!(event, Event::Connected | Event::Closed | Event::Draining) {
                tracing::warn!(service, "NATS: {event}");
            }
            async {}
        });
    let place = nats.servers();
    let client = options.connect(servers).await.map_err(|error| match error.kind() {
        ConnectErrorKind::Io | ConnectErrorKind::Dns | ConnectErrorKind::TimedOut if !is_about_tls(&error) => {
            Error::Broker(format!("{place} cannot be reached: {error}"))
        }
        _ => Error::Config(format!("NATS at {place} refused the connection: {error}")),
    })?;
    let (major, minor) = OLDEST_SERVER;
    if !client.is_server_compatible(major, minor, 0) {
        let version = client.server_info().version;
        return Err(Error::Config(format!(
            "NATS at {place} is version {version}, and Pavane needs {major}.{minor} or later"
        )));
    } else if !client.server_info().jetstream && nats.domain.is_none() {
        return Err(Error::Config(format!("NATS at {place} has no JetStream: start it with `-js`")));
    }
    Ok(client)
}

fn is_about_tls(error: &async_nats::ConnectError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    cause.and_then(std::io::Error::get_ref).is_some_and(|cause| cause.is::<rustls::Error>())
}

async fn credentials(nats: &Nats, servers: &[ServerAddr]) -> Result<ConnectOptions, Error> {
    let unreadable =
        |name: &'static str| move |error: std::io::Error| Error::Config(format!("{name} cannot be read: {error}"));
    let files = [("NATS_CA", &nats.ca_file), ("NATS_CERT", &nats.certificate_file), ("NATS_KEY", &nats.key_file)];
    for (name, file) in files {
        file.as_ref().map(std::fs::File::open).transpose().map_err(unreadable(name))?;
    }
    let mut options = ConnectOptions::new();
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
        Some((user, Some(password))) => options = options.user_and_password(decoded(user), decoded(password)),
        Some((token, None)) => options = options.token(decoded(token)),
        None => {}
    }
    if let Some((user, password)) = nats.user.clone().zip(nats.password.clone()) {
        options = options.user_and_password(user, password);
    }
    if let Some(token) = &nats.token {
        options = options.token(token.clone());
    }
    if let Some(file) = &nats.nkey_file {
        let seed = std::fs::read_to_string(file).map_err(unreadable("NATS_NKEY"))?;
        options = options.nkey(seed.trim_start_matches('\u{feff}').trim().into());
    }
    if let Some(file) = &nats.credentials_file {
        options = options.credentials_file(file).await.map_err(unreadable("NATS_CREDS"))?;
    }
    if let Some(file) = &nats.ca_file {
        options = options.add_root_certificates(file.clone()).require_tls(true);
    }
    if let Some((certificate, key)) = nats.certificate_file.clone().zip(nats.key_file.clone()) {
        options = options.add_client_certificate(certificate, key).require_tls(true);
    }
    Ok(options)
}
