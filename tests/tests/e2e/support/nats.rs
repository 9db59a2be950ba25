//! NATS servers with settings of a test's own. Each keeps its files in the system's folder, under
//! its name.

use std::path::{Path, PathBuf};

use pavane_dev::{Nats, free_port};
use pavane_tests::system::System;

const JETSTREAM: &str = "jetstream { store_dir: $NATS_DATA }";

/// Writes a file into the system's folder, and returns its path.
pub fn write_file(system: &System, name: &str, text: &str) -> PathBuf {
    let path = system.folder().join(name);
    std::fs::write(&path, text).unwrap();
    path
}

/// Writes the configuration of a server with JetStream and these further settings.
pub fn write_settings(system: &System, name: &str, settings: &str) -> PathBuf {
    let text = format!("server_name: {name}\n{JETSTREAM}\n{settings}");
    write_file(system, &format!("{name}.conf"), &text)
}

pub fn start_server(system: &System, name: &str, settings: &str) -> Nats {
    start(&write_settings(system, name, settings))
}

pub fn start_server_without_jetstream(system: &System, name: &str, settings: &str) -> Nats {
    let text = format!("server_name: {name}\n{settings}");
    start(&write_file(system, &format!("{name}.conf"), &text))
}

fn start(file: &Path) -> Nats {
    let server = Nats::new(&file.with_extension("nats"), free_port().unwrap());
    let arguments = ["-c".into(), file.display().to_string()];
    server.with(arguments).started().unwrap()
}
