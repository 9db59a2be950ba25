//! Runs an example's services in one process, with a NATS server and the tracker.
//!
//! This is a convenience for trying the examples. In production each service is a program of its
//! own, which needs only `Service::from_env(name)?.handle(handlers).run().await`.

mod options;
mod process;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use pavane::prelude::*;
use pavane::{Config, ServiceBuilder, Telemetry};
use pavane_dev::{Jaeger, Servers};

pub use self::options::Options;
use self::process::Process;

/// How to build one service of an example.
pub struct ServiceSpec {
    pub name: &'static str,
    /// Adds the service's handlers to its builder.
    pub handlers: fn(ServiceBuilder, &Settings) -> ServiceBuilder,
    /// Makes the service's HTTP routes, once it runs.
    pub routes: fn(Service, &Settings) -> Router,
}

/// What a service may need to know about the process that runs it.
#[derive(Clone, Default)]
pub struct Settings {
    /// The deadline of the sagas that this process starts.
    pub deadline: Duration,
    /// The URL at which this process serves its routes.
    pub url: String,
}

/// The services that run in this process, by name.
pub type RunningServices = BTreeMap<&'static str, Service>;

/// Runs an example until SIGTERM or Ctrl-C. Once the services are ready, `traffic` is called to
/// seed them and to start sagas.
pub fn run(
    example: &str,
    specs: &[ServiceSpec],
    mut options: Options,
    traffic: impl AsyncFnOnce(&RunningServices, &Settings) -> Result<()>,
) -> Result<()> {
    options.validate_only(specs)?;

    let mut config = Config::from_env()?;
    config.data = match &options.data {
        Some(folder) => folder.clone(),
        None => config.data.join(example),
    };
    config.database_url = options.postgres.clone();

    // Variables are dropped in reverse order, so the servers stop after everything that uses them.
    let mut servers = None;
    config.nats.url = match &options.nats {
        Some(url) => url.clone(),
        None => servers.insert(Servers::start(&config.data)?).nats_url(),
    };
    let jaeger = servers.as_ref().and_then(Servers::jaeger);

    let process_name = if options.only.is_empty() {
        example.to_owned()
    } else {
        options.only.join("-")
    };
    let collector_url = jaeger.map(Jaeger::collector_url);
    let telemetry = Telemetry::with_collector(&process_name, collector_url.as_deref())?;
    let jaeger_url = match std::env::var("PAVANE_JAEGER_URL") {
        Ok(url) => Some(url),
        Err(_) => jaeger.map(Jaeger::url),
    };

    let process = Process {
        example,
        specs,
        options,
        config,
        telemetry: &telemetry,
        jaeger_url,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(process.run(traffic))
}

/// Prints a program's error, if it has one, and returns the code to exit with.
pub fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
