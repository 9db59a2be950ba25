//! Lets a service in any language start sagas and take part in them, over HTTP.
//!
//! The gateway is an ordinary Pavane service, whose handlers come from a TOML file and call the URLs in it.
//! `docs/gateway.md` describes the file and the protocol.

#![warn(missing_docs)]

mod calls;
mod file;
mod reply;
mod routes;
mod signing;

use std::sync::Arc;

pub use file::File;
use pavane::ErrorKind;
use pavane::web::{self, Guard};
use pavane::{CancellationToken, Config, Error, Service, ServiceBuilder};
use signing::Signer;

/// The OpenAPI document of the gateway's routes, and of the calls that it makes.
pub const OPENAPI: &str = include_str!("openapi.json");

/// The gateway's secrets, which are kept out of its file.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Secrets {
    /// `PAVANE_GATEWAY_SECRET`: signs every call. It is required if the file has any URL.
    pub signing: Option<String>,
    /// `PAVANE_GATEWAY_PREVIOUS_SECRET`: signs every call too, while participants move to the new secret.
    pub previous_signing: Option<String>,
    /// `PAVANE_GATEWAY_TOKEN`: every request must carry it. It is required on any address but loopback.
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
    let caller = calls::Caller::new(String::new(), Signer::default(), false)?;
    Ok(
        Service::builder(&file.service, Config::default()).handle(calls::Participants {
            sagas: file.sagas.clone(),
            caller,
        }),
    )
}

/// Runs the gateway until the token is cancelled. `more` are further routes, such as `/metrics`.
pub async fn run(
    file: File,
    secrets: Secrets,
    config: Config,
    more: axum::Router,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let listener = web::listen(&file.listen).await?;
    let guard = Guard::new(&listener, secrets.token.as_deref(), "PAVANE_GATEWAY_TOKEN")?;
    let address = listener
        .local_addr()
        .map_err(|error| Error::new(ErrorKind::InvalidSetting, error.to_string()))?;
    if file.url.is_none() && address.ip().is_unspecified() {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            format!(
                "the gateway listens on {address}, so its file must say at which `url` others reach it"
            ),
        ));
    }
    let url = file.url.clone().unwrap_or(format!("http://{address}"));
    let signer = if file.urls().next().is_some() {
        Signer::new(&secrets)?
    } else {
        Signer::default()
    };
    let caller = calls::Caller::new(
        url.clone(),
        signer,
        file.urls().any(|url| url.scheme() == "https"),
    )?;
    let participants = calls::Participants {
        sagas: file.sagas.clone(),
        caller,
    };

    // Callbacks are still taken while the calls in flight finish.
    let service = Service::builder(&file.service, config)
        .handle(participants)
        .shutdown(shutdown)
        .spawn()
        .await?;
    let routes = web::traced(routes::routes(Arc::new(routes::Gateway {
        service: service.clone(),
        sagas: file.sagas,
        url,
    })));
    let routes = web::json_errors(
        guard
            .protect(routes.merge(more))
            .merge(web::probes(vec![service.clone()])),
    );
    web::serve_with(listener, routes, &service).await
}
