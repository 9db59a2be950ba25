//! Jaeger on loopback, with its traces in memory.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::install::{is_installed, once, run};
use crate::port::{is_listening, preferred_or_free};
use crate::{Process, cache, free_port};

const PACKAGE: &str = "github.com/jaegertracing/jaeger/cmd/jaeger";
const PROGRAM: &str = if cfg!(windows) {
    "jaeger.exe"
} else {
    "jaeger"
};
const VERSION: &str = "v1.75.0";
const USUAL_COLLECTOR_PORT: u16 = 4318;
const USUAL_QUERY_PORT: u16 = 16686;

/// A running Jaeger. Dropping it stops it.
#[derive(Debug)]
pub struct Jaeger {
    _process: Process,
    collector_port: u16,
    query_port: u16,
}

impl Jaeger {
    /// What to tell someone who has no Jaeger.
    pub const ADVICE: &str = "for traces, put `jaeger` from jaegertracing.io/download on \
        PATH, or run `pavane dev --install-jaeger`";

    /// The program, if it is on the path or has been installed.
    pub fn find() -> Option<PathBuf> {
        if let Ok(program) = which::which("jaeger") {
            return Some(program);
        }
        let cached = cache().join(cache_folder_name());
        if !is_installed(&cached) {
            return None;
        }
        Some(cached.join(PROGRAM))
    }

    /// Finds the program, or builds it with Go. Such a build has Jaeger's API, but not its pages.
    pub fn install() -> Result<PathBuf> {
        if let Some(program) = Self::find() {
            return Ok(program);
        }
        let folder = once(&cache(), &cache_folder_name(), build_with_go)?;
        Ok(folder.join(PROGRAM))
    }

    /// Starts the program with its files in `folder`, on its usual ports if they are free.
    pub fn start(program: &Path, folder: &Path) -> Result<Self> {
        let collector_port = preferred_or_free(USUAL_COLLECTOR_PORT)?;
        let query_port = preferred_or_free(USUAL_QUERY_PORT)?;
        let grpc_port = free_port()?;

        let config_file = folder.join("jaeger.yaml");
        std::fs::create_dir_all(folder)?;
        std::fs::write(&config_file, config(collector_port, query_port, grpc_port))?;

        let mut command = Command::new(program);
        command.arg("--config").arg(config_file);
        // Jaeger would send spans about itself to a collector that does not exist.
        command.env("OTEL_TRACES_SAMPLER", "always_off");
        let mut process = Process::start(&mut command, &folder.join("jaeger.log"))?;
        process
            .wait_until(|| is_listening(collector_port) && is_listening(query_port))
            .context("Jaeger did not start")?;

        Ok(Self {
            _process: process,
            collector_port,
            query_port,
        })
    }

    /// The URL at which it receives spans, by OTLP over HTTP.
    pub fn collector_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.collector_port)
    }

    /// The URL of its pages and its API.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.query_port)
    }
}

fn cache_folder_name() -> String {
    format!("jaeger-{VERSION}")
}

fn build_with_go(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    let go = |arguments: &[&str]| {
        let mut command = Command::new("go");
        command.args(arguments).current_dir(folder);
        run("Building Jaeger with Go", &mut command)
    };
    go(&["mod", "init", "jaeger"])?;
    go(&["get", "-tool", &format!("{PACKAGE}@{VERSION}")])?;
    go(&["build", "-o", PROGRAM, PACKAGE])
}

fn config(collector_port: u16, query_port: u16, grpc_port: u16) -> String {
    format!(
        "service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines: {{ traces: {{ receivers: [otlp], exporters: [jaeger_storage_exporter] }} }}
  telemetry: {{ metrics: {{ level: none }} }}
extensions:
  jaeger_storage: {{ backends: {{ memory: {{ memory: {{ max_traces: 100000 }} }} }} }}
  jaeger_query:
    storage: {{ traces: memory }}
    http: {{ endpoint: '127.0.0.1:{query_port}' }}
    grpc: {{ endpoint: '127.0.0.1:{grpc_port}' }}
receivers: {{ otlp: {{ protocols: {{ http: {{ endpoint: '127.0.0.1:{collector_port}' }} }} }} }}
exporters: {{ jaeger_storage_exporter: {{ trace_storage: memory }} }}
"
    )
}
