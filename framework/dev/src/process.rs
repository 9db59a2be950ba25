//! A child process that does not outlive the process that started it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::os::{self, Stop, Watchdog};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const LOG_TAIL_BYTES: i64 = 8192;

/// A running program, whose output goes to a log file. Dropping it stops it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    log: PathBuf,
    /// `None` once the program has ended.
    watchdog: Option<Watchdog>,
    /// How [`Self::stop`] ends the program.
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

        // A Ctrl-C tells this process to drain its work, for which it still needs its servers.
        os::shield_from_ctrl_c(command);
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .with_context(|| format!("{} cannot be started", command.get_program().display()))?;

        let watchdog = Some(Watchdog::start(&child)?);
        Ok(Self {
            child,
            log: log.into(),
            watchdog,
            stop: Stop::Terminate,
        })
    }

    /// Sets how [`Self::stop`] ends the program.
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
            }
            if began.elapsed() > START_TIMEOUT {
                bail!(
                    "it is not ready after {START_TIMEOUT:?}:\n{}",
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
        // The system may now give the id to another process, which the watchdog must not signal.
        self.watchdog = None;
        Some(status)
    }

    /// The end of its log.
    pub fn log_tail(&self) -> String {
        let mut tail = Vec::new();
        if let Ok(mut log) = File::open(&self.log) {
            // This fails for a shorter log, which is then read from its start.
            let _ = log.seek(SeekFrom::End(-LOG_TAIL_BYTES));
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

    /// Lets it continue after [`Self::freeze`].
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
            if let Some(status) = self.exited() {
                return status;
            }
            if began.elapsed() > STOP_TIMEOUT {
                os::stop(&mut self.child, Stop::Kill);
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
