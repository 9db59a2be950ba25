//! What every installer needs: a cache folder, a way to fill it once, and a way to run a program.

mod nats;
mod postgres;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

pub use self::nats::{NATS_VERSION, NatsInstaller};
pub(crate) use self::postgres::postgres_programs;

/// The file whose presence shows that a folder in the cache is complete.
const INSTALLED: &str = "installed";

/// Where installed servers are kept: `PAVANE_CACHE`, or else `pavane` in the user's cache folder.
pub fn cache() -> PathBuf {
    if let Some(cache) = path_from_env("PAVANE_CACHE") {
        return cache;
    }
    let user_cache = match path_from_env("XDG_CACHE_HOME") {
        Some(folder) => folder,
        None => std::env::home_dir().unwrap_or_default().join(".cache"),
    };
    user_cache.join("pavane")
}

/// The value of an environment variable, unless it is unset or empty.
fn path_from_env(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    if value.is_empty() {
        return None;
    }
    Some(value.into())
}

/// Returns the folder `cache/name`, after calling `fill` to make it if nobody has yet.
///
/// Other processes wait meanwhile, so none of them sees a folder that is half filled.
pub fn once(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    create_folder(cache)?;
    let _lock = lock_file(&cache.join(format!("{name}.lock")))?;

    let folder = cache.join(name);
    if !is_installed(&folder) {
        // An attempt that failed may have left files behind.
        let _ = std::fs::remove_dir_all(&folder);
        fill(&folder)?;
        File::create(folder.join(INSTALLED))?;
    }
    Ok(folder)
}

/// Whether [`once`] has finished filling this folder.
pub(crate) fn is_installed(folder: &Path) -> bool {
    folder.join(INSTALLED).exists()
}

pub(crate) fn create_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("{} cannot be made", folder.display()))
}

/// Waits for an exclusive lock on a file. The lock is held until the file is dropped.
pub(crate) fn lock_file(path: &Path) -> Result<File> {
    let file = File::create(path)?;
    file.lock()?;
    Ok(file)
}

/// Runs an installer, and shows `what` it does beside a spinner.
pub fn run(what: &str, command: &mut Command) -> Result<()> {
    eprintln!("{what} (only this once)");
    let spinner = ProgressBar::new_spinner().with_message(what.to_owned());
    spinner.enable_steady_tick(Duration::from_millis(100));
    let output = command.output();
    spinner.finish_and_clear();

    let output = output.with_context(|| format!("{what} failed"))?;
    ensure!(
        output.status.success(),
        "{what} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

/// Installs Debian packages. Returns `false` without trying if this user is not root, or the
/// system has no `apt-get`.
pub fn apt_get(packages: &[&str]) -> Result<bool> {
    if !crate::os::is_root() || which::which("apt-get").is_err() {
        return Ok(false);
    }
    // `apt-get` fails if another one is running, so our processes take turns.
    std::fs::create_dir_all(cache())?;
    let _lock = lock_file(&cache().join("apt.lock"))?;

    let mut update = Command::new("apt-get");
    update.arg("update");
    run("Updating the package lists", &mut update)?;

    let mut install = Command::new("apt-get");
    install
        .args(["install", "-y", "--no-install-recommends"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive");
    run(&format!("Installing {}", packages.join(", ")), &mut install)?;
    Ok(true)
}
