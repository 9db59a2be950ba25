//! Runs an example's services in one process, with a NATS server and a tracker unless told otherwise.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use futures_util::future::{try_join, try_join_all};
use pavane::prelude::*;
use pavane::{CancellationToken, Config, ServiceBuilder, Telemetry, web};
use pavane_dev::Servers;
use pavane_tracker::Tracker;

#[derive(clap::Args)]
pub struct Options {
    /// Where state lives
    #[arg(long, value_name = "DIR", env = "PAVANE_DATA")]
    data: Option<PathBuf>,
    /// Use this NATS server instead of starting one
    #[arg(long, value_name = "URL", env = "NATS_URL", hide_env_values = true)]
    nats: Option<String>,
    /// Use PostgreSQL, with a schema for each service
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    postgres: Option<String>,
    /// Run only these services (`tracker` counts as one)
    #[arg(long, value_name = "a,b", value_delimiter = ',')]
    only: Vec<String>,
    /// Where the services' routes listen
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// Where the tracker listens
    #[arg(long, value_name = "ADDR")]
    tracker: Option<String>,
    /// The deadline of the sagas that this process starts
    #[arg(long, default_value = "30s", value_parser = pavane::parse_time_limit)]
    deadline: Duration,
    /// Seed nothing and order nothing
    #[arg(long)]
    no_traffic: bool,
}

/// What the parts of an example may need to know.
#[derive(Clone)]
pub struct Setting {
    pub deadline: Duration,
    /// Where this process's routes are.
    pub url: String,
}

/// One service of an example: its handlers, and its routes.
pub struct Part {
    pub name: &'static str,
    pub handlers: fn(ServiceBuilder, &Setting) -> ServiceBuilder,
    pub routes: fn(Service, &Setting) -> Router,
}

/// The services that run in this process, by name.
pub type Running = BTreeMap<&'static str, Service>;

pub fn exit(result: Result<()>) -> ExitCode {
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Listens where told to, or else on the usual port if that is free.
async fn listen(address: Option<&str>, usual: &str) -> Result<(tokio::net::TcpListener, String)> {
    let listener = match web::listen(address.unwrap_or(usual)).await {
        Err(_) if address.is_none() => web::listen("127.0.0.1:0").await?,
        listener => listener?,
    };
    let url = format!("http://{}", listener.local_addr()?).replace("0.0.0.0", "127.0.0.1");
    Ok((listener, url))
}

/// Runs until SIGTERM or Ctrl-C. `traffic` gets the services, to seed them and place orders.
pub fn run(
    name: &str,
    parts: &[Part],
    mut options: Options,
    traffic: impl AsyncFnOnce(Running, Setting) -> Result<()>,
) -> Result<()> {
    options
        .only
        .iter_mut()
        .for_each(|name| *name = name.trim().to_lowercase());
    let names = Vec::from_iter(parts.iter().map(|part| part.name).chain(["tracker"]));
    if let Some(unknown) = options
        .only
        .iter()
        .find(|name| !names.contains(&name.as_str()))
    {
        return fatal(format_args!(
            "--only names {unknown:?}, and the services are {}",
            names.join(", ")
        ));
    }
    let mut config = Config::from_env()?;
    config.data = options
        .data
        .take()
        .unwrap_or_else(|| config.data.join(name));
    config.database_url = options.postgres.take();
    // These are declared first, so that they stop last.
    let servers = options
        .nats
        .is_none()
        .then(|| Servers::start(&config.data))
        .transpose()?;
    config.nats.url = options
        .nats
        .take()
        .or(servers.as_ref().map(Servers::nats_url))
        .unwrap_or_default();
    let jaeger = servers.as_ref().and_then(Servers::jaeger);
    let process = if options.only.is_empty() {
        name.into()
    } else {
        options.only.join("-")
    };
    let telemetry = Telemetry::with_collector(
        &process,
        jaeger.map(|jaeger| jaeger.collector_url()).as_deref(),
    )?;

    let mut tracking = pavane_tracker::Options::default();
    tracking.token = std::env::var("PAVANE_TRACKER_TOKEN").ok();
    tracking.jaeger_url = std::env::var("PAVANE_JAEGER_URL")
        .ok()
        .or(jaeger.map(|jaeger| jaeger.url()));
    let traces = tracking
        .jaeger_url
        .clone()
        .unwrap_or(pavane_dev::Jaeger::ADVICE.into());
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let is_chosen = |name: &str| {
                options.only.is_empty() || options.only.iter().any(|only| only == name)
            };
            let (signal, shutdown) = (pavane::shutdown_signal(), CancellationToken::new());
            let (listener, url) = listen(options.http.as_deref(), "127.0.0.1:8080").await?;
            let setting = Setting {
                deadline: options.deadline,
                url,
            };
            let parts = Vec::from_iter(parts.iter().filter(|part| is_chosen(part.name)));
            let builders = parts.iter().map(|part| {
                (part.handlers)(
                    Service::builder(part.name, config.clone()).shutdown(shutdown.clone()),
                    &setting,
                )
            });
            let services = async {
                let services = pavane::spawn_all(builders).await?;
                Ok::<_, pavane::Failure>(Vec::from_iter(parts.iter().zip(services)))
            };
            let tracker = async {
                if !is_chosen("tracker") {
                    return Ok(None);
                }
                let (listener, url) = listen(options.tracker.as_deref(), "127.0.0.1:8090").await?;
                Ok(Some((
                    Tracker::start(config.clone(), tracking, listener, signal.clone()).await?,
                    url,
                )))
            };
            let Some(started) = signal
                .run_until_cancelled(try_join(services, tracker))
                .await
            else {
                return Ok(());
            };
            let (services, (tracker, tracker_url)) =
                started.map(|(services, tracker)| (services, tracker.unzip()))?;

            let running = Running::from_iter(
                services
                    .iter()
                    .map(|(part, service)| (part.name, service.clone())),
            );
            let routes = services
                .iter()
                .map(|(part, service)| web::traced((part.routes)(service.clone(), &setting)));
            let metrics = telemetry.prometheus();
            let common = web::probes(running.values().cloned().collect())
                .route("/metrics", get(async move || metrics.render()));
            let routes = web::json_errors(routes.fold(common, Router::merge));
            println!(
                "`{name}` is ready.\n  Routes:  {}\n  Traces:  {traces}",
                setting.url
            );
            tracker_url.inspect(|url| println!("  Tracker: {url}"));

            let serve = async {
                web::serve_within(listener, routes, config.http, signal.clone()).await;
                shutdown.cancel();
                Ok(())
            };
            let traffic = async {
                let traffic = (!options.no_traffic)
                    .then(|| signal.run_until_cancelled(traffic(running.clone(), setting.clone())));
                if let Some(Some(Err(error))) =
                    futures_util::future::OptionFuture::from(traffic).await
                {
                    tracing::warn!("the traffic has stopped: {error}");
                }
                Ok(())
            };
            let tracker = try_join_all(tracker.map(Tracker::serve));
            tokio::try_join!(
                try_join_all(running.values().map(Service::stopped)),
                tracker,
                serve,
                traffic
            )?;
            Ok(())
        })
}
