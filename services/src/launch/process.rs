//! Starts the selected services and the tracker, and serves their routes until the process is told
//! to stop.

use axum::Router;
use axum::routing::get;
use futures_util::future::{try_join, try_join_all};
use pavane::prelude::*;
use pavane::{CancellationToken, Config, Telemetry, web};
use pavane_dev::Jaeger;
use pavane_tracker::Tracker;
use tokio::net::TcpListener;

use super::options::TRACKER;
use super::{Options, RunningServices, ServiceSpec, Settings};

const DEFAULT_ROUTES_ADDRESS: &str = "127.0.0.1:8080";
const DEFAULT_TRACKER_ADDRESS: &str = "127.0.0.1:8090";

/// An example that is configured, and whose servers are up.
pub(super) struct Process<'a> {
    pub example: &'a str,
    pub specs: &'a [ServiceSpec],
    pub options: Options,
    pub config: Config,
    pub telemetry: &'a Telemetry,
    pub jaeger_url: Option<String>,
}

struct StartedTracker {
    tracker: Tracker,
    url: String,
}

impl Process<'_> {
    /// Runs until SIGTERM or Ctrl-C, or until a service or the tracker fails.
    pub async fn run(
        &self,
        traffic: impl AsyncFnOnce(&RunningServices, &Settings) -> Result<()>,
    ) -> Result<()> {
        // The signal stops the routes. The services stop only after that, so that they can still
        // answer the requests that are in flight.
        let signal = pavane::shutdown_signal();
        let stop_services = CancellationToken::new();

        let listener = listen(self.options.http.as_deref(), DEFAULT_ROUTES_ADDRESS).await?;
        let settings = Settings {
            deadline: self.options.deadline,
            url: url_of(&listener)?,
        };
        let starting = try_join(
            self.start_services(&settings, &stop_services),
            self.start_tracker(&signal),
        );
        let Some(started) = signal.run_until_cancelled(starting).await else {
            return Ok(());
        };
        let (services, tracker) = started?;
        let routes = self.routes(&services, &settings);
        self.print_urls(&settings, tracker.as_ref());

        let run_services = try_join_all(services.values().map(Service::stopped));
        let run_tracker = async {
            match tracker {
                Some(started) => started.tracker.serve().await,
                None => Ok(()),
            }
        };
        let run_routes = async {
            web::serve_within(listener, routes, self.config.http, signal.clone()).await;
            stop_services.cancel();
            Ok(())
        };
        let run_traffic = async {
            if self.options.no_traffic {
                return Ok(());
            }
            let traffic = traffic(&services, &settings);
            if let Some(Err(error)) = signal.run_until_cancelled(traffic).await {
                tracing::warn!("the traffic has stopped: {error}");
            }
            Ok(())
        };
        tokio::try_join!(run_services, run_tracker, run_routes, run_traffic)?;
        Ok(())
    }

    async fn start_services(
        &self,
        settings: &Settings,
        shutdown: &CancellationToken,
    ) -> Result<RunningServices> {
        let mut names = Vec::new();
        let mut builders = Vec::new();
        for spec in self.specs {
            if self.options.selects(spec.name) {
                let builder = Service::builder(spec.name, self.config.clone());
                let builder = builder.shutdown(shutdown.clone());
                names.push(spec.name);
                builders.push((spec.handlers)(builder, settings));
            }
        }

        let services = pavane::spawn_all(builders).await?;
        Ok(names.into_iter().zip(services).collect())
    }

    /// Returns `None` if `--only` leaves the tracker out.
    async fn start_tracker(&self, signal: &CancellationToken) -> Result<Option<StartedTracker>> {
        if !self.options.selects(TRACKER) {
            return Ok(None);
        }

        let mut options = pavane_tracker::Options::default();
        options.token = std::env::var("PAVANE_TRACKER_TOKEN").ok();
        options.jaeger_url = self.jaeger_url.clone();

        let listener = listen(self.options.tracker.as_deref(), DEFAULT_TRACKER_ADDRESS).await?;
        let url = url_of(&listener)?;
        let tracker =
            Tracker::start(self.config.clone(), options, listener, signal.clone()).await?;
        Ok(Some(StartedTracker { tracker, url }))
    }

    /// The routes of every running service, beside the health probes and `/metrics`.
    fn routes(&self, services: &RunningServices, settings: &Settings) -> Router {
        let metrics = self.telemetry.prometheus();
        let probes = web::probes(services.values().cloned().collect());
        let mut routes = probes.route("/metrics", get(async move || metrics.render()));

        for spec in self.specs {
            if let Some(service) = services.get(spec.name) {
                let service_routes = (spec.routes)(service.clone(), settings);
                routes = routes.merge(web::traced(service_routes));
            }
        }
        web::json_errors(routes)
    }

    fn print_urls(&self, settings: &Settings, tracker: Option<&StartedTracker>) {
        let traces = self.jaeger_url.as_deref().unwrap_or(Jaeger::ADVICE);

        println!("`{}` is ready.", self.example);
        println!("  Routes:  {}", settings.url);
        println!("  Traces:  {traces}");
        if let Some(tracker) = tracker {
            println!("  Tracker: {}", tracker.url);
        }
    }
}

/// Listens on the address that the user chose. If there is none, it takes the default address, or
/// any free port if that is in use.
async fn listen(chosen: Option<&str>, default: &str) -> Result<TcpListener> {
    if let Some(address) = chosen {
        return Ok(web::listen(address).await?);
    }
    match web::listen(default).await {
        Ok(listener) => Ok(listener),
        Err(_) => Ok(web::listen("127.0.0.1:0").await?),
    }
}

/// A URL by which a client on this machine reaches the listener.
fn url_of(listener: &TcpListener) -> Result<String> {
    let url = format!("http://{}", listener.local_addr()?);
    Ok(url.replace("0.0.0.0", "127.0.0.1"))
}
