//! The commands that keep running: `dev`, `tracker` and `gateway`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use pavane::{Config, Telemetry, web};
use pavane_dev::{Jaeger, Servers};
use pavane_gateway::{File, Secrets};
use pavane_tracker::{Options, Tracker};
use tokio::runtime::Runtime;

use crate::output::print;

#[derive(clap::Args)]
pub struct Tracking {
    /// Where the tracker listens. Any address but loopback needs PAVANE_TRACKER_TOKEN
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8090")]
    listen: String,
    /// Where state lives, unless DATABASE_URL is set
    #[arg(long, value_name = "DIR", env = "PAVANE_DATA", default_value = "data")]
    data: PathBuf,
    /// How long a settled saga is kept
    #[arg(long, default_value = "30days", value_parser = pavane::parse_duration)]
    retention: Duration,
    /// Where Jaeger's pages are, for links to traces
    #[arg(long, value_name = "URL", env = "PAVANE_JAEGER_URL")]
    jaeger_url: Option<String>,
}

#[derive(clap::Args)]
pub struct Dev {
    #[command(flatten)]
    tracking: Tracking,
    /// First build Jaeger with Go, if it is not installed
    #[arg(long)]
    install_jaeger: bool,
}

#[derive(clap::Args)]
pub struct Gateway {
    /// The gateway's TOML file
    #[arg(required_unless_present = "openapi")]
    file: Option<PathBuf>,
    /// Only check the file, and print what it handles for `pavane check`
    #[arg(long)]
    manifest: bool,
    /// Only print the OpenAPI document
    #[arg(long)]
    openapi: bool,
}

impl Tracking {
    pub async fn run(self, mut config: Config, jaeger_url: Option<String>) -> Result<()> {
        let _telemetry = Telemetry::init("tracker")?;
        let mut options = Options::default();
        (options.token, options.jaeger_url, options.retention) = (
            std::env::var("PAVANE_TRACKER_TOKEN").ok(),
            self.jaeger_url.or(jaeger_url),
            self.retention,
        );
        config.data = self.data;
        let listener = web::listen(&self.listen).await?;
        let address = listener.local_addr()?;
        let tracker = Tracker::start(config, options, listener, pavane::shutdown_signal()).await?;
        println!("Tracker: http://{address}");
        Ok(tracker.serve().await?)
    }
}

impl Dev {
    pub fn run(self, mut config: Config, runtime: &Runtime) -> Result<()> {
        self.install_jaeger.then(Jaeger::install).transpose()?;
        let servers = Servers::start(&self.tracking.data)?;
        config.nats.url = servers.nats_url();
        println!("NATS:    NATS_URL={}", config.nats.url);
        match servers.jaeger() {
            Some(jaeger) => println!(
                "Jaeger:  {}, with OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={}/v1/traces",
                jaeger.url(),
                jaeger.collector_url()
            ),
            None => println!("Jaeger:  {}", Jaeger::ADVICE),
        }
        runtime.block_on(self.tracking.run(config, servers.jaeger().map(Jaeger::url)))
    }
}

impl Gateway {
    pub fn run(self, config: Config, runtime: &Runtime) -> Result<()> {
        let Some(path) = self.file.filter(|_| !self.openapi) else {
            return print(pavane_gateway::OPENAPI);
        };
        let read = || anyhow::Ok(File::parse(&std::fs::read_to_string(&path)?)?);
        let file = read().with_context(|| path.display().to_string())?;
        if self.manifest {
            return print(&format!(
                "{:#}\n",
                pavane::manifests(&[pavane_gateway::describe(&file)?])
            ));
        }
        let telemetry = Telemetry::init("gateway")?;
        let metrics = telemetry.prometheus();
        let metrics = axum::Router::new().route(
            "/metrics",
            axum::routing::get(async move || metrics.render()),
        );
        runtime.block_on(async {
            Ok(pavane_gateway::run(
                file,
                Secrets::from_env(),
                config,
                metrics,
                pavane::shutdown_signal(),
            )
            .await?)
        })
    }
}
