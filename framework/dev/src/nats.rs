//! A NATS server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::install::create_folder;
use crate::port::is_listening;
use crate::{NatsInstaller, Process, free_port};

/// A NATS server, which can be killed and started again with the same port and data.
///
/// Dropping it stops it.
#[derive(Debug)]
pub struct Nats {
    folder: PathBuf,
    port: u16,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    process: Option<Process>,
}

impl Nats {
    /// Starts a server with JetStream on a free port, with its data and log in `folder`.
    pub fn start(folder: &Path) -> Result<Self> {
        Self::new(folder, free_port()?).with(["-js"]).started()
    }

    /// A server that is not running yet, and has no JetStream unless its arguments say so.
    pub fn new(folder: &Path, port: u16) -> Self {
        Self {
            folder: folder.into(),
            port,
            arguments: Vec::new(),
            environment: Vec::new(),
            process: None,
        }
    }

    /// Adds command-line arguments.
    pub fn with(mut self, arguments: impl IntoIterator<Item: ToString>) -> Self {
        self.arguments
            .extend(arguments.into_iter().map(|argument| argument.to_string()));
        self
    }

    /// Sets an environment variable, which its configuration file can use.
    pub fn with_variable(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.push((name.into(), value.to_string()));
        self
    }

    /// Starts the server, and returns it.
    pub fn started(mut self) -> Result<Self> {
        self.restart()?;
        Ok(self)
    }

    /// Starts the server, after killing it if it is running.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        create_folder(&self.folder)?;
        ensure!(!is_listening(self.port), "port {} is taken", self.port);

        let mut process = Process::start(&mut self.command()?, &self.folder.join("nats.log"))?;
        process
            .wait_until(|| is_listening(self.port))
            .context("nats-server did not start")?;
        self.process = Some(process);
        Ok(())
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(NatsInstaller::default().find()?);
        command
            .args(&self.arguments)
            .args(["-a", "127.0.0.1", "-p", &self.port.to_string()])
            .env("NATS_DATA", &self.folder)
            .envs(self.environment.clone());

        // A configuration file names the data folder itself, through `NATS_DATA`.
        let has_config_file = self.arguments.iter().any(|argument| argument == "-c");
        if !has_config_file {
            command.arg("-sd").arg(&self.folder);
        }
        Ok(command)
    }

    /// Ends the server with SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill();
        }
    }

    /// Shuts the server down cleanly.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Its process, while it runs.
    pub fn process(&mut self) -> Option<&mut Process> {
        self.process.as_mut()
    }

    /// Publishes a message to a stream, and waits until it is stored.
    ///
    /// The header lines are sent as they are, even ones that a client library would refuse. Each
    /// must end in `\r\n`.
    pub fn publish_raw(&self, subject: &str, header_lines: &str, body: &str) -> Result<()> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;

        let headers = format!("NATS/1.0\r\n{header_lines}\r\n");
        let sizes = format!("{} {}", headers.len(), headers.len() + body.len());
        write!(socket, "CONNECT {{\"headers\":true}}\r\nSUB answer 1\r\n")?;
        write!(
            socket,
            "HPUB {subject} answer {sizes}\r\n{headers}{body}\r\n"
        )?;

        for line in BufReader::new(socket).lines() {
            let line = line.context("no stream answered")?;
            ensure!(
                !line.starts_with("-ERR") && !line.starts_with("{\"error\""),
                "the server refused it: {line}"
            );
            if line.starts_with("{\"stream\"") {
                return Ok(());
            }
        }
        bail!("the server closed the connection")
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// The folder that holds its streams.
    pub fn data(&self) -> PathBuf {
        self.folder.join("jetstream")
    }
}
