//! Controls child processes on Windows, by job objects and process groups.

use std::io;
use std::os::windows::io::AsRawHandle;
use std::os::windows::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use win32job::{ExtendedLimitInfo, Job};

use super::Stop;

const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;

/// A job object that holds a child. Windows ends the child when the handle to the job closes, which
/// also happens if this process is killed.
#[derive(Debug)]
pub struct Watchdog {
    _job: Job,
}

impl Watchdog {
    pub fn start(child: &Child) -> io::Result<Self> {
        let job = Job::create_with_limit_info(ExtendedLimitInfo::new().limit_kill_on_job_close())?;
        job.assign_process(child.as_raw_handle() as isize)?;
        Ok(Self { _job: job })
    }
}

/// Gives the command its own process group, so that a Ctrl-C in the console does not reach it.
pub fn shield_from_ctrl_c(command: &mut Command) {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP);
}

pub fn stop(child: &mut Child, _: Stop) {
    let _ = child.kill();
}

/// Windows has no root, so there are no privileges to drop and no folder to hand over.
pub fn is_root() -> bool {
    false
}

pub fn drop_privileges(_: &mut Command) {}

pub fn hand_over(_: &Path) -> io::Result<()> {
    Ok(())
}
