//! Finds PostgreSQL's programs, and installs them if there are none.

use std::env::consts::EXE_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{apt_get, cache, once, run};

const NEEDED_PROGRAMS: [&str; 4] = ["initdb", "postgres", "pg_isready", "psql"];
/// Debian keeps each version's programs in `<version>/bin` here, which is not on the path.
const DEBIAN_FOLDER: &str = "/usr/lib/postgresql";

/// The folder that holds PostgreSQL's programs. If the system has none, they are installed from
/// Debian's packages, or else from conda-forge.
pub(crate) fn postgres_programs() -> Result<PathBuf> {
    if let Some(folder) = find_on_system() {
        return Ok(folder);
    }
    let cached = once(&cache(), "postgresql", install)?;
    Ok(find_on_system().unwrap_or(cached.join("bin")))
}

fn find_on_system() -> Option<PathBuf> {
    let mut candidates = Vec::new();
    if let Some(folder) = folder_of_initdb() {
        candidates.push(folder);
    }
    if let Ok(versions) = std::fs::read_dir(DEBIAN_FOLDER) {
        for version in versions.flatten() {
            candidates.push(version.path().join("bin"));
        }
    }
    candidates.into_iter().find(|folder| has_programs(folder))
}

/// The `initdb` on the path may be a link, and the other programs lie beside its target.
fn folder_of_initdb() -> Option<PathBuf> {
    let initdb = which::which("initdb").ok()?.canonicalize().ok()?;
    Some(initdb.parent()?.to_owned())
}

fn has_programs(folder: &Path) -> bool {
    NEEDED_PROGRAMS
        .iter()
        .all(|program| folder.join(program).with_extension(EXE_EXTENSION).exists())
}

fn install(folder: &Path) -> Result<()> {
    if apt_get(&["postgresql"])? {
        // The programs are elsewhere, but `once` needs the folder to record that it is done.
        std::fs::create_dir_all(folder)?;
        return Ok(());
    }

    let conda = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(|program| which::which(program).ok())
        .context("PostgreSQL is not installed: install it, or micromamba, and put it on PATH")?;
    let mut command = Command::new(conda);
    command
        .args(["create", "-y", "-c", "conda-forge", "postgresql", "-p"])
        .arg(folder);
    run("Installing PostgreSQL from conda-forge", &mut command)
}
