//! The servers of a development session.

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};

use crate::{Jaeger, Nats, free_port};

/// NATS, and Jaeger if it is installed, with their data in one folder. Dropping this stops them.
#[derive(Debug)]
pub struct Servers {
    nats_url: String,
    jaeger: Option<Jaeger>,
    _nats: Option<Nats>,
    _lock: File,
}

impl Servers {
    /// Starts them. If another process runs the servers of this folder, its NATS is used, since two would corrupt the data.
    pub fn start(data: &Path) -> Result<Self> {
        let folder = data.join("nats");
        std::fs::create_dir_all(&folder)
            .with_context(|| format!("{} cannot be made", folder.display()))?;
        let (starting, lock, url) = (
            File::create(folder.join("starting.lock"))?,
            File::create(folder.join("running.lock"))?,
            folder.join("url"),
        );
        starting.lock()?;
        if lock.try_lock().is_err() {
            return Ok(Self {
                nats_url: std::fs::read_to_string(url)?,
                jaeger: None,
                _nats: None,
                _lock: lock,
            });
        }
        // The last run's server takes a moment to stop if its owner was killed. Keeping its port keeps its clients.
        let last = std::fs::read_to_string(&url)
            .ok()
            .and_then(|url| url.rsplit(':').next()?.parse::<u16>().ok());
        let is_free = |port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok();
        for _ in (0..100).take_while(|_| last.is_some_and(|port| !is_free(&port))) {
            std::thread::sleep(std::time::Duration::from_millis(30));
        }
        let port = [4222]
            .into_iter()
            .chain(last)
            .find(is_free)
            .map_or_else(free_port, Ok)?;
        let nats = Nats::new(&folder, port).with(["-js"]).started()?;
        std::fs::write(url, nats.url())?;
        let jaeger = Jaeger::find().map(|program| Jaeger::start(&program, &data.join("jaeger")));
        let jaeger = jaeger.and_then(|started| {
            started
                .inspect_err(|error| eprintln!("Going on without traces: {error:#}"))
                .ok()
        });
        Ok(Self {
            nats_url: nats.url(),
            jaeger,
            _nats: Some(nats),
            _lock: lock,
        })
    }

    /// The URL of NATS.
    pub fn nats_url(&self) -> String {
        self.nats_url.clone()
    }

    /// Jaeger, if it was started.
    pub fn jaeger(&self) -> Option<&Jaeger> {
        self.jaeger.as_ref()
    }
}
