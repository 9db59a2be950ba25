//! Jaeger on loopback, with its traces in memory.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::install::{once, run};
use crate::{Process, cache, free_port};

const PACKAGE: &str = "github.com/jaegertracing/jaeger/cmd/jaeger";
const PROGRAM: &str = if cfg!(windows) {
    "jaeger.exe"
} else {
    "jaeger"
};
const VERSION: &str = "v1.75.0";

/// A running Jaeger. Dropping it stops it.
#[derive(Debug)]
pub struct Jaeger {
    _process: Process,
    collector: u16,
    pages: u16,
}

impl Jaeger {
    /// What to tell someone who has no Jaeger.
    pub const ADVICE: &str = "for traces, put `jaeger` from jaegertracing.io/download on PATH, or run `pavane dev --install-jaeger`";

    /// The program, if it is on the path or has been installed.
    pub fn find() -> Option<PathBuf> {
        let cached = cache().join(format!("jaeger-{VERSION}"));
        which::which("jaeger").ok().or_else(|| {
            cached
                .join("installed")
                .exists()
                .then(|| cached.join(PROGRAM))
        })
    }

    /// Finds the program, or builds it with Go. Such a build has Jaeger's API, but not its pages.
    pub fn install() -> Result<PathBuf> {
        let build = |folder: &Path| {
            std::fs::create_dir_all(folder)?;
            let go = |arguments: &[&str]| {
                run(
                    "Building Jaeger with Go",
                    Command::new("go").args(arguments).current_dir(folder),
                )
            };
            go(&["mod", "init", "jaeger"])?;
            go(&["get", "-tool", &format!("{PACKAGE}@{VERSION}")])?;
            go(&["build", "-o", PROGRAM, PACKAGE])
        };
        Self::find().map_or_else(
            || Ok(once(&cache(), &format!("jaeger-{VERSION}"), build)?.join(PROGRAM)),
            Ok,
        )
    }

    /// Starts it, on its usual ports where they are free.
    pub fn start(program: &Path, folder: &Path) -> Result<Self> {
        let usual = |port| {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port))
                .map_or_else(|_| free_port(), |_| Ok(port))
        };
        let (collector, pages, grpc) = (usual(4318)?, usual(16686)?, free_port()?);
        let config = format!(
            "service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines: {{ traces: {{ receivers: [otlp], exporters: [jaeger_storage_exporter] }} }}
  telemetry: {{ metrics: {{ level: none }} }}
extensions:
  jaeger_storage: {{ backends: {{ memory: {{ memory: {{ max_traces: 100000 }} }} }} }}
  jaeger_query:
    storage: {{ traces: memory }}
    http: {{ endpoint: '127.0.0.1:{pages}' }}
    grpc: {{ endpoint: '127.0.0.1:{grpc}' }}
receivers: {{ otlp: {{ protocols: {{ http: {{ endpoint: '127.0.0.1:{collector}' }} }} }} }}
exporters: {{ jaeger_storage_exporter: {{ trace_storage: memory }} }}
"
        );
        std::fs::create_dir_all(folder)?;
        std::fs::write(folder.join("jaeger.yaml"), config)?;
        let mut command = Command::new(program);
        // Its own spans would go to a collector that is not there.
        command
            .arg("--config")
            .arg(folder.join("jaeger.yaml"))
            .env("OTEL_TRACES_SAMPLER", "always_off");
        let mut process = Process::start(&mut command, &folder.join("jaeger.log"))?;
        let is_listening = |port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok();
        process
            .wait_until(|| is_listening(collector) && is_listening(pages))
            .context("Jaeger did not start")?;
        Ok(Self {
            _process: process,
            collector,
            pages,
        })
    }

    /// Where OTLP over HTTP goes.
    pub fn collector_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.collector)
    }

    /// Where its pages and API are.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.pages)
    }
}
