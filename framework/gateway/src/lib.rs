//! Lets a service in any language start sagas and take part in them, over HTTP.
//!
//! The gateway is an ordinary Pavane service, whose handlers come from a TOML file and call the
//! URLs in it. `docs/gateway.md` describes the file and the protocol.

#![warn(missing_docs)]

mod calls;
mod file;
mod handlers;
mod reply;
mod routes;
mod signing;

use std::sync::Arc;

use pavane::web::{self, Guard};
use pavane::{CancellationToken, Config, Error, ErrorKind, Service, ServiceBuilder};
use tokio::net::TcpListener;

use crate::calls::Caller;
pub use crate::file::File;
use crate::handlers::Participants;
use crate::routes::Gateway;
use crate::signing::Signer;

/// The OpenAPI document of the gateway's routes, and of the calls that it makes.
pub const OPENAPI: &str = include_str!("openapi.json");

/// The gateway's secrets, which are kept out of its file.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Secrets {
    /// `PAVANE_GATEWAY_SECRET`: signs every call. It is required if the file has any URL.
    pub signing: Option<String>,
    /// `PAVANE_GATEWAY_PREVIOUS_SECRET`: signs every call too, while participants move to the new
    /// secret.
    pub previous_signing: Option<String>,
    /// `PAVANE_GATEWAY_TOKEN`: every request must carry it. It is required on any address but
    /// loopback.
    pub token: Option<String>,
}

impl Secrets {
    /// Reads the variables.
    pub fn from_env() -> Self {
        Self {
            signing: std::env::var("PAVANE_GATEWAY_SECRET").ok(),
            previous_signing: std::env::var("PAVANE_GATEWAY_PREVIOUS_SECRET").ok(),
            token: std::env::var("PAVANE_GATEWAY_TOKEN").ok(),
        }
    }
}

/// The service that the file describes, not yet started, for [`pavane::manifests`].
pub fn describe(file: &File) -> Result<ServiceBuilder, Error> {
    let caller = Caller::new(String::new(), Signer::default(), &[])?;
    Ok(service_builder(file, caller, Config::default()))
}

/// Runs the gateway until the token is cancelled. `more` are further routes, such as `/metrics`.
///
/// # Errors
///
/// Fails if a secret that the file needs is missing or malformed, if the address cannot be listened
/// on, or if the service fails.
pub async fn run(
    file: File,
    secrets: Secrets,
    config: Config,
    more: axum::Router,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let listener = web::listen(&file.listen).await?;
    let guard = Guard::new(&listener, secrets.token.as_deref(), "PAVANE_GATEWAY_TOKEN")?;
    let url = public_url(&file, &listener)?;

    let participant_urls = file.urls();
    let signer = if participant_urls.is_empty() {
        Signer::default()
    } else {
        Signer::new(&secrets)?
    };
    let caller = Caller::new(url.clone(), signer, &participant_urls)?;

    // The token stops the service and not the server, so that callbacks are still taken while the
    // calls in flight finish.
    let builder = service_builder(&file, caller, config);
    let service = builder.shutdown(shutdown).spawn().await?;

    let gateway = Arc::new(Gateway {
        service: service.clone(),
        sagas: file.sagas,
        url,
    });
    let protected = guard.protect(web::traced(routes::routes(gateway)).merge(more));
    let routes = protected.merge(web::probes(vec![service.clone()]));
    web::serve_with(listener, web::json_errors(routes), &service).await
}

fn service_builder(file: &File, caller: Caller, config: Config) -> ServiceBuilder {
    Service::builder(&file.service, config).handle(Participants {
        sagas: file.sagas.clone(),
        caller: Arc::new(caller),
    })
}

/// The URL at which callers and participants reach the gateway.
fn public_url(file: &File, listener: &TcpListener) -> Result<String, Error> {
    if let Some(url) = &file.url {
        return Ok(url.clone());
    }

    let address = listener.local_addr().map_err(|error| {
        let message = format!("the gateway's own address cannot be read: {error}");
        Error::new(ErrorKind::InvalidSetting, message).with_source(error)
    })?;
    if address.ip().is_unspecified() {
        let message = format!(
            "the gateway listens on {address}, so its file must say at which `url` others reach it"
        );
        return Err(Error::new(ErrorKind::InvalidSetting, message));
    }
    Ok(format!("http://{address}"))
}
