//! A child process that does not outlive its owner.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::os::{self, Stop, Watchdog};

const START_PATIENCE: Duration = Duration::from_secs(60);
const STOP_PATIENCE: Duration = Duration::from_secs(30);

/// A port on loopback that nothing listens on.
///
/// It lies below the range of outgoing connections, so that none takes it while its server restarts.
pub fn free_port() -> Result<u16> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates = (0..10_000).map(|_| {
        10_000
            + (std::process::id().wrapping_mul(617) + NEXT.fetch_add(1, Ordering::Relaxed)) % 20_000
    });
    candidates
        .map(|port| port as u16)
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("no port is free")
}

/// A running program, whose output goes to a log file. Dropping it stops it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    log: PathBuf,
    /// `None` once the program has ended.
    watchdog: Option<Watchdog>,
    stop: Stop,
}

impl Process {
    /// Starts a program, and appends its output to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let output = File::options()
            .create(true)
            .append(true)
            .open(log)
            .with_context(|| format!("{} cannot be written", log.display()))?;
        // It must outlast the Ctrl-C that tells its owner to drain.
        os::shield_from_ctrl_c(command);
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn();
        let child = child
            .with_context(|| format!("{} cannot be started", command.get_program().display()))?;
        let watchdog = Some(Watchdog::start(&child)?);
        Ok(Self {
            child,
            log: log.into(),
            watchdog,
            stop: Stop::Terminate,
        })
    }

    pub(crate) fn stopped_by(mut self, how: Stop) -> Self {
        self.stop = how;
        self
    }

    /// Waits until `is_ready`, and fails with the end of the log if the program ends first.
    pub fn wait_until(&mut self, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let began = Instant::now();
        while !is_ready() {
            if let Some(status) = self.exited() {
                bail!("it ended with {status}:\n{}", self.log_tail());
            } else if began.elapsed() > START_PATIENCE {
                bail!(
                    "it is not ready after {START_PATIENCE:?}:\n{}",
                    self.log_tail()
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// How it ended, if it has.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok()??;
        // The id may now be given to another process.
        self.watchdog = None;
        Some(status)
    }

    /// The end of its log.
    pub fn log_tail(&self) -> String {
        let mut tail = Vec::new();
        if let Ok(mut log) = File::open(&self.log) {
            let _ = log.seek(SeekFrom::End(-8192));
            let _ = log.read_to_end(&mut tail);
        }
        String::from_utf8_lossy(&tail).into_owned()
    }

    /// Freezes it with SIGSTOP.
    #[cfg(unix)]
    pub fn freeze(&mut self) {
        if self.exited().is_none() {
            os::freeze(&self.child);
        }
    }

    /// Lets it run on.
    #[cfg(unix)]
    pub fn thaw(&mut self) {
        if self.exited().is_none() {
            os::thaw(&self.child);
        }
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        self.end(Stop::Kill);
    }

    /// Asks it to stop, and waits until it has. On Windows it is ended at once.
    pub fn stop(&mut self) -> ExitStatus {
        self.end(self.stop)
    }

    fn end(&mut self, how: Stop) -> ExitStatus {
        if self.exited().is_none() {
            os::stop(&mut self.child, how);
        }
        let began = Instant::now();
        loop {
            match self.exited() {
                Some(status) => return status,
                None if began.elapsed() > STOP_PATIENCE => os::stop(&mut self.child, Stop::Kill),
                None => {}
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}
