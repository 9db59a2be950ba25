//! Helpers for `axum` routes in front of a service: a server with limits, JSON errors, trace
//! context and probes.

mod activity;
mod admission;
mod errors;
mod extract;
mod guard;
mod probes;
mod rejection;
mod server;
mod trace;

use axum::Router;
use tokio::net::TcpListener;

pub use self::errors::{json_errors, refusal};
pub use self::extract::{Body, Wait};
pub use self::guard::Guard;
pub use self::probes::probes;
pub use self::trace::traced;
use crate::{CancellationToken, Error, ErrorKind, HttpLimits, Service};

/// Listens on an address, such as `127.0.0.1:8080`.
///
/// It fails with [`Error::Config`] if the address cannot be read, or is in use.
pub async fn listen(address: &str) -> Result<TcpListener, Error> {
    TcpListener::bind(address.trim()).await.map_err(|error| {
        let message = format!("cannot listen on {address}: {error}");
        Error::new(ErrorKind::InvalidSetting, message).with_source(error)
    })
}

/// Does the same as [`serve_within`], with the default limits.
pub async fn serve(listener: TcpListener, routes: Router, shutdown: CancellationToken) {
    serve_within(listener, routes, HttpLimits::default(), shutdown).await;
}

/// Serves routes over HTTP/1 and HTTP/2 until the token is cancelled, and then gives the requests
/// in flight a moment to finish.
///
/// A route is called once the request's whole body has arrived. A request that is past a limit
/// never reaches its route: it gets a 503 with `Retry-After`, or a 408 if its body is too slow, or
/// a 413 if its body could never fit. The [`probes()`] are answered all the same.
///
/// ```no_run
/// # async fn run(routes: axum::Router) -> Result<(), pavane::Error> {
/// let mut limits = pavane::Config::from_env()?.http;
/// limits.max_bytes = 256 << 20;
/// let listener = pavane::web::listen("127.0.0.1:8080").await?;
/// pavane::web::serve_within(listener, routes, limits, pavane::shutdown_signal()).await;
/// # Ok(()) }
/// ```
pub async fn serve_within(
    listener: TcpListener,
    routes: Router,
    limits: HttpLimits,
    shutdown: CancellationToken,
) {
    server::run(listener, routes, limits, shutdown).await;
}

/// Does the same as [`serve_within`] for as long as the service runs, with the limits in the
/// service's settings.
///
/// It returns what [`Service::stopped`] returns, so an error says why the service stopped by
/// itself.
pub async fn serve_with(
    listener: TcpListener,
    routes: Router,
    service: &Service,
) -> Result<(), Error> {
    let shutdown = CancellationToken::new();
    let serving = serve_within(listener, routes, service.http_limits(), shutdown.clone());
    let stopping = async {
        let result = service.stopped().await;
        shutdown.cancel();
        result
    };

    let (result, ()) = tokio::join!(stopping, serving);
    result
}
