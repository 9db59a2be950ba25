//! The limits of an HTTP server.

use std::time::Duration;

/// What one HTTP server of `pavane::web` takes at once, and how long it waits for a client.
///
/// No limit applies to the time that a route takes to answer, so long polls and event streams stay
/// open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HttpLimits {
    /// `PAVANE_HTTP_MAX_CONNECTIONS`: open connections, and also requests in progress, of which
    /// HTTP/2 has many on one connection. A server never gives its connections more than a third of
    /// the files that the process may open.
    pub max_connections: usize,
    /// `PAVANE_HTTP_MAX_BYTES`: the total size of the bodies that are being read, handled or sent.
    /// Bodies of up to 8 KiB are not counted, so large requests cannot crowd out ordinary ones.
    pub max_bytes: usize,
    /// `PAVANE_HTTP_READ_TIMEOUT`: how long a client has to send the head of its first request, to
    /// send each body, and to take a large answer.
    pub read_timeout: Duration,
    /// `PAVANE_HTTP_IDLE_TIMEOUT`: how long a client has between an answer and the whole head of
    /// its next request.
    pub idle_timeout: Duration,
}

impl Default for HttpLimits {
    fn default() -> Self {
        Self {
            max_connections: 10_000,
            // A service holds several copies of a request while it commits and publishes it. This
            // much fits in 1 GiB.
            max_bytes: 64 << 20,
            read_timeout: Duration::from_secs(30),
            // Clients and load balancers mostly keep a connection for 60 to 90 s, and should be the
            // ones to close it.
            idle_timeout: Duration::from_secs(120),
        }
    }
}
