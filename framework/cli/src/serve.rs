//! The commands that keep running: `dev`, `tracker` and `gateway`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use pavane::{Config, Telemetry, web};
use pavane_dev::{Jaeger, Servers};
use pavane_gateway::{File, Secrets};
use pavane_tracker::{Options, Tracker};
use tokio::runtime::Runtime;

use crate::output::print;

#[derive(clap::Args)]
pub struct TrackerFlags {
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
    tracker: TrackerFlags,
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

impl TrackerFlags {
    pub async fn run(self, mut config: Config) -> Result<()> {
        let _telemetry = Telemetry::init("tracker")?;
        config.data = self.data;
        let mut options = Options::default();
        options.token = std::env::var("PAVANE_TRACKER_TOKEN").ok();
        options.jaeger_url = self.jaeger_url;
        options.retention = self.retention;

        let listener = web::listen(&self.listen).await?;
        let address = listener.local_addr()?;
        let tracker = Tracker::start(config, options, listener, pavane::shutdown_signal()).await?;
        println!("Tracker: http://{address}");
        Ok(tracker.serve().await?)
    }
}

impl Dev {
    pub fn run(mut self, mut config: Config, runtime: &Runtime) -> Result<()> {
        if self.install_jaeger {
            Jaeger::install()?;
        }
        let servers = Servers::start(&self.tracker.data)?;
        config.nats.url = servers.nats_url();
        println!("NATS:    NATS_URL={}", config.nats.url);

        if let Some(jaeger) = servers.jaeger() {
            println!(
                "Jaeger:  {}, with OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={}/v1/traces",
                jaeger.url(),
                jaeger.collector_url()
            );
            self.tracker.jaeger_url.get_or_insert(jaeger.url());
        } else {
            println!("Jaeger:  {}", Jaeger::ADVICE);
        }
        runtime.block_on(self.tracker.run(config))
    }
}

impl Gateway {
    pub fn run(self, config: Config, runtime: &Runtime) -> Result<()> {
        if self.openapi {
            return print(pavane_gateway::OPENAPI);
        }
        let path = self.file.context("name the gateway's file")?;
        let file = read_gateway_file(&path).with_context(|| path.display().to_string())?;
        if self.manifest {
            let manifests = pavane::manifests(&[pavane_gateway::describe(&file)?]);
            return print(&format!("{manifests:#}\n"));
        }

        let telemetry = Telemetry::init("gateway")?;
        let prometheus = telemetry.prometheus();
        let metrics = Router::new().route("/metrics", get(async move || prometheus.render()));
        runtime.block_on(async {
            let shutdown = pavane::shutdown_signal();
            pavane_gateway::run(file, Secrets::from_env(), config, metrics, shutdown).await?;
            Ok(())
        })
    }
}

fn read_gateway_file(path: &Path) -> Result<File> {
    let text = std::fs::read_to_string(path)?;
    Ok(File::parse(&text)?)
}
