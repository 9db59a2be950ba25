//! A throwaway PostgreSQL server on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::os::{self, Stop};
use crate::{Process, Proxy, free_port, install};

/// A PostgreSQL server with its data in a temporary folder. Dropping it stops it, and deletes the
/// data.
#[derive(Debug)]
pub struct Postgres {
    process: Option<Process>,
    /// The folder that holds `initdb`, `postgres` and the other programs.
    programs: PathBuf,
    folder: TempDir,
    port: u16,
    /// The address that its clients use, if that has to stay the same through a failover.
    front: Option<Proxy>,
}

impl Postgres {
    /// Makes a cluster, and starts its server on a free port.
    pub fn start() -> Result<Self> {
        let mut server = Self::without_data()?;
        let mut initdb = server.program("initdb");
        initdb
            .args(["-U", "pavane", "-A", "trust", "-E", "UTF8"])
            .args(["--locale=C", "--no-sync", "-D"])
            .arg(server.data());
        output_of(&mut initdb)?;

        server.restart()?;
        Ok(server)
    }

    /// Like [`Self::start`], but with a URL that stays the same when it [fails
    /// over](Self::fail_over).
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
            programs: install::postgres_programs()?,
            folder,
            port: free_port()?,
            front: None,
        })
    }

    /// Starts a streaming standby of this server, which has all that is committed so far.
    pub fn standby(&self) -> Result<Self> {
        let mut standby = Self::without_data()?;
        let mut backup = self.program("pg_basebackup");
        backup
            .args(["--write-recovery-conf", "--checkpoint=fast"])
            .args(["--no-sync", "--no-manifest", "-D"])
            .arg(standby.data());
        output_of(&mut backup)?;

        standby.restart()?;
        Ok(standby)
    }

    /// Makes a standby writable. It stops following its primary, and so lacks whatever the primary
    /// commits later.
    pub fn promote(&self) -> Result<()> {
        // `pg_promote()` is not used, because a query that waits in it can block the replay of the
        // log that it is waiting for.
        let mut pg_ctl = self.program("pg_ctl");
        pg_ctl.args(["promote", "--wait", "-D"]).arg(self.data());
        output_of(&mut pg_ctl)?;
        Ok(())
    }

    /// Crashes this server, and puts a promoted standby in its place. A movable address moves there
    /// at once.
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
            .env("PGPORT", self.port.to_string())
            .env("PGUSER", "pavane")
            .env("PGDATABASE", "postgres");
        // PostgreSQL refuses to run as root.
        os::drop_privileges(&mut command);
        command
    }

    /// Starts the server, after crashing it if it is running.
    pub fn restart(&mut self) -> Result<()> {
        self.crash();
        let settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "max_connections=400",
            // A time zone far from UTC exposes any use of local time.
            "timezone=Asia/Kathmandu",
        ];
        let mut command = self.program("postgres");
        command.arg("-D").arg(self.data());
        for setting in settings {
            command.args(["-c", setting]);
        }

        let log = self.folder.path().join("postgres.log");
        // SIGQUIT is PostgreSQL's immediate shutdown, after which it recovers as from a crash.
        let mut process = Process::start(&mut command, &log)?.stopped_by(Stop::Quit);
        process
            .wait_until(|| output_of(&mut self.program("pg_isready")).is_ok())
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
        let mut psql = self.program("psql");
        psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statements]);
        output_of(&mut psql)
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

    /// The proxy behind its movable address, if it has one.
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

/// Runs a command to its end, and returns what it printed. It fails if the command does.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}
