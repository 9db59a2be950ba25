//! The settings for the connection to NATS.

use std::fmt;
use std::path::PathBuf;

use async_nats::ServerAddr;

/// How to reach NATS. Its `Debug` shows no credentials.
#[derive(Clone)]
#[non_exhaustive]
pub struct Nats {
    /// `NATS_URL`: one or more servers, with commas between them. A user and password may be part
    /// of it.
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

impl Nats {
    /// A server on this machine, with no credentials and no TLS.
    pub(super) fn local() -> Self {
        Self {
            url: "nats://127.0.0.1:4222".into(),
            credentials_file: None,
            nkey_file: None,
            token: None,
            user: None,
            password: None,
            ca_file: None,
            certificate_file: None,
            key_file: None,
            tls_first: false,
            domain: None,
        }
    }

    /// The servers' addresses, without any credentials that the URL holds.
    pub fn servers(&self) -> String {
        let addresses: Vec<String> = self
            .url
            .split(',')
            .filter_map(|url| url.trim().parse::<ServerAddr>().ok())
            .map(|server| format!("{}:{}", server.host(), server.port()))
            .collect();
        addresses.join(",")
    }
}

impl fmt::Debug for Nats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Nats")
            .field("servers", &self.servers())
            .finish_non_exhaustive()
    }
}
