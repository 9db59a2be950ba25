//! Controls child processes on Unix, by signals, process groups and user ids.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};

use super::Stop;

/// The id of the user and the group `nobody`.
const NOBODY: u32 = 65534;

/// Waits until its input closes, then thaws and interrupts the process `$1`.
const WATCHDOG_SCRIPT: &str = r#"read _; kill -CONT "$1"; kill -INT "$1""#;

/// A shell that stops a child if this process ends without doing so.
///
/// Its input is a pipe from this process, which the system closes even after a SIGKILL.
#[derive(Debug)]
pub struct Watchdog(Child);

impl Watchdog {
    pub fn start(child: &Child) -> io::Result<Self> {
        let mut shell = Command::new("sh");
        shell.args(["-c", WATCHDOG_SCRIPT, "sh", &child.id().to_string()]);
        shield_from_ctrl_c(&mut shell);
        shell
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map(Self)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Gives the command its own process group, so that a Ctrl-C in the terminal does not reach it.
pub fn shield_from_ctrl_c(command: &mut Command) {
    command.process_group(0);
}

pub fn stop(child: &mut Child, how: Stop) {
    let signal = match how {
        Stop::Terminate => Signal::TERM,
        Stop::Quit => Signal::QUIT,
        Stop::Kill => Signal::KILL,
    };
    let _ = kill_process(Pid::from_child(child), signal);
    // A frozen process would not act on the signal.
    thaw(child);
}

pub fn freeze(child: &Child) {
    let _ = kill_process(Pid::from_child(child), Signal::STOP);
}

pub fn thaw(child: &Child) {
    let _ = kill_process(Pid::from_child(child), Signal::CONT);
}

pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Makes the command run as `nobody`, if this process runs as root.
pub fn drop_privileges(command: &mut Command) {
    if is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
}

/// Lets a command write to the folder after [`drop_privileges`].
pub fn hand_over(folder: &Path) -> io::Result<()> {
    std::fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    if is_root() {
        chown(folder, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}
