//! A throwaway PostgreSQL server on loopback.

use std::env::consts::EXE_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::install::{apt_get, once, run};
use crate::os::{self, Stop};
use crate::{Process, Proxy, cache, free_port};

/// A PostgreSQL server with its data in a temporary folder. Dropping it stops it, and deletes the data.
#[derive(Debug)]
pub struct Postgres {
    process: Option<Process>,
    programs: PathBuf,
    folder: TempDir,
    port: u16,
    /// The address that its clients use, if that has to outlast a failover.
    front: Option<Proxy>,
}

fn installed() -> Option<PathBuf> {
    let on_path = which::which("initdb")
        .ok()
        .and_then(|initdb| Some(initdb.canonicalize().ok()?.parent()?.to_owned()));
    let packaged = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .map(|version| version.path().join("bin"));
    on_path.into_iter().chain(packaged).find(|folder| {
        ["initdb", "postgres", "pg_isready", "psql"]
            .iter()
            .all(|program| folder.join(program).with_extension(EXE_EXTENSION).exists())
    })
}

/// The folder of PostgreSQL's programs: as installed, else from Debian's packages, else from conda-forge.
fn programs() -> Result<PathBuf> {
    if let Some(folder) = installed() {
        return Ok(folder);
    }
    let folder = once(&cache(), "postgresql", |folder| {
        if apt_get(&["postgresql"])? {
            return Ok(std::fs::create_dir_all(folder)?);
        }
        let conda = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|program| which::which(program).ok());
        let mut conda = Command::new(conda.context(
            "PostgreSQL is not installed: install it, or micromamba, and put it on PATH",
        )?);
        run(
            "Installing PostgreSQL from conda-forge",
            conda
                .args(["create", "-y", "-c", "conda-forge", "postgresql", "-p"])
                .arg(folder),
        )
    })?;
    Ok(installed().unwrap_or(folder.join("bin")))
}

impl Postgres {
    /// Makes a cluster, and starts its server on a free port.
    pub fn start() -> Result<Self> {
        let mut server = Self::without_data()?;
        let arguments = [
            "-U",
            "pavane",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
            "-D",
        ];
        finish(server.program("initdb").args(arguments).arg(server.data()))?;
        server.restart().map(|()| server)
    }

    /// As [`Self::start`], with a URL that stays the same when it [fails over](Self::fail_over).
    pub fn start_with_movable_address() -> Result<Self> {
        let mut server = Self::start()?;
        server.front = Some(Proxy::start(server.port)?);
        Ok(server)
    }

    fn without_data() -> Result<Self> {
        let folder = TempDir::with_prefix("pavane-postgres-")?;
        os::hand_over(folder.path())?;
        Ok(Self {
            process: None,
            programs: programs()?,
            folder,
            port: free_port()?,
            front: None,
        })
    }

    /// Starts a streaming standby of this server, which has all that is committed so far.
    pub fn standby(&self) -> Result<Self> {
        let mut standby = Self::without_data()?;
        let arguments = [
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
            "--no-manifest",
            "-D",
        ];
        finish(
            self.program("pg_basebackup")
                .args(arguments)
                .arg(standby.data()),
        )?;
        standby.restart().map(|()| standby)
    }

    /// Makes a standby writable. It hears no more from its primary, and so falls behind if that runs on.
    pub fn promote(&self) -> Result<()> {
        // A query that waits in `pg_promote()` can hold up the very replay that it waits for.
        finish(
            self.program("pg_ctl")
                .args(["promote", "--wait", "-D"])
                .arg(self.data()),
        )
        .map(drop)
    }

    /// Crashes this server, and puts a promoted standby in its place. A movable address moves there at once.
    pub fn fail_over(&mut self, mut promoted: Self) {
        promoted.front = self.front.take();
        self.crash();
        if let Some(front) = &promoted.front {
            front.move_to(promoted.port);
        }
        *self = promoted;
    }

    /// One of PostgreSQL's programs, such as `pg_dump`, set to reach this server.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command
            .current_dir(self.folder.path())
            .env("PGHOST", "127.0.0.1")
            .env("PGPORT", self.port.to_string());
        command
            .env("PGUSER", "pavane")
            .env("PGDATABASE", "postgres");
        // PostgreSQL refuses to run as root.
        os::drop_privileges(&mut command);
        command
    }

    /// Starts the server, after crashing it if it is running.
    pub fn restart(&mut self) -> Result<()> {
        self.crash();
        // A zone far from UTC shows up any use of local time.
        let settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "max_connections=400",
            "timezone=Asia/Kathmandu",
        ];
        let mut command = self.program("postgres");
        command
            .arg("-D")
            .arg(self.data())
            .args(settings.into_iter().flat_map(|setting| ["-c", setting]));
        let mut process = Process::start(&mut command, &self.folder.path().join("postgres.log"))?
            .stopped_by(Stop::Quit);
        process
            .wait_until(|| finish(&mut self.program("pg_isready")).is_ok())
            .context("PostgreSQL did not start")?;
        self.process = Some(process);
        Ok(())
    }

    /// Ends the server at once, so that it has to recover from its log.
    pub fn crash(&mut self) {
        self.process = None;
    }

    /// Runs statements, and returns what they select, with `|` between columns.
    pub fn sql(&self, statements: &str) -> Result<String> {
        finish(
            self.program("psql")
                .args(["-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statements]),
        )
    }

    /// The URL of its database.
    pub fn url(&self) -> String {
        let port = self.front.as_ref().map_or(self.port, Proxy::port);
        format!("postgres://pavane@127.0.0.1:{port}/postgres")
    }

    /// The port that the server itself listens on.
    #[doc(hidden)]
    pub fn port(&self) -> u16 {
        self.port
    }

    /// What its movable address leads through.
    #[doc(hidden)]
    pub fn proxy(&self) -> Option<&Proxy> {
        self.front.as_ref()
    }

    /// A folder that its programs can write to.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }
}

fn finish(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}
