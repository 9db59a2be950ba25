//! The servers of a development session.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::install::{create_folder, lock_file};
use crate::port::is_free;
use crate::{Jaeger, Nats, free_port};

const USUAL_NATS_PORT: u16 = 4222;

/// NATS, and Jaeger if it is installed, with their data in one folder. Dropping this stops them.
#[derive(Debug)]
pub struct Servers {
    nats_url: String,
    jaeger: Option<Jaeger>,
    /// `None` if another process runs the servers.
    _nats: Option<Nats>,
    /// Locked by the process that runs the servers, for as long as it does.
    _running_lock: File,
}

impl Servers {
    /// Starts the servers, with their data in the folder `data`.
    ///
    /// If another process already runs the servers of this folder, its NATS is used instead, since
    /// two servers would corrupt the data.
    pub fn start(data: &Path) -> Result<Self> {
        let folder = data.join("nats");
        create_folder(&folder)?;
        let url_file = folder.join("url");

        // Processes start one at a time, so one that finds the servers running also finds their
        // URL.
        let _starting_lock = lock_file(&folder.join("starting.lock"))?;
        let running_lock = File::create(folder.join("running.lock"))?;
        if running_lock.try_lock().is_err() {
            return Ok(Self {
                nats_url: std::fs::read_to_string(url_file)?,
                jaeger: None,
                _nats: None,
                _running_lock: running_lock,
            });
        }

        let port = choose_nats_port(read_port(&url_file))?;
        let nats = Nats::new(&folder, port).with(["-js"]).started()?;
        std::fs::write(url_file, nats.url())?;
        Ok(Self {
            nats_url: nats.url(),
            jaeger: start_jaeger(&data.join("jaeger")),
            _nats: Some(nats),
            _running_lock: running_lock,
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

/// The port in the URL that the last session wrote, if there was one.
fn read_port(url_file: &Path) -> Option<u16> {
    let url = std::fs::read_to_string(url_file).ok()?;
    url.rsplit(':').next()?.parse().ok()
}

/// Prefers the usual port, and then that of the last session, on which its clients can reconnect.
fn choose_nats_port(last_port: Option<u16>) -> Result<u16> {
    if let Some(port) = last_port {
        wait_until_free(port);
    }
    if is_free(USUAL_NATS_PORT) {
        return Ok(USUAL_NATS_PORT);
    }
    match last_port {
        Some(port) if is_free(port) => Ok(port),
        _ => free_port(),
    }
}

/// Waits for up to three seconds. If the last session was killed, its server takes a moment to
/// stop.
fn wait_until_free(port: u16) {
    for _ in 0..100 {
        if is_free(port) {
            return;
        }
        std::thread::sleep(Duration::from_millis(30));
    }
}

/// Traces are optional, so a Jaeger that is missing or fails does not stop the session.
fn start_jaeger(folder: &Path) -> Option<Jaeger> {
    let program = Jaeger::find()?;
    match Jaeger::start(&program, folder) {
        Ok(jaeger) => Some(jaeger),
        Err(error) => {
            eprintln!("Going on without traces: {error:#}");
            None
        }
    }
}
