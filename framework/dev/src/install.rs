//! Finds a `nats-server` that is new enough, and installs one if there is none.

use std::env::consts::EXE_EXTENSION;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

/// The release that is installed when none is found.
pub const NATS_VERSION: &str = "v2.15.3";
const OLDEST: (u32, u32) = (2, 14);
const RELEASES: &str = "https://github.com/nats-io/nats-server/releases/download";
/// Several times the size of any release.
const MAX_DOWNLOAD_BYTES: u64 = 200 << 20;

/// Where installed servers are kept: `PAVANE_CACHE`, or else `pavane` in the user's cache folder.
pub fn cache() -> PathBuf {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let user = || {
        variable("XDG_CACHE_HOME")
            .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
    };
    variable("PAVANE_CACHE").unwrap_or_else(|| user().join("pavane"))
}

/// Returns `cache/name`, after `fill` has made it once. Other processes wait meanwhile, and never see half of it.
pub fn once(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    std::fs::create_dir_all(cache)
        .with_context(|| format!("{} cannot be made", cache.display()))?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (folder, done) = (cache.join(name), cache.join(name).join("installed"));
    if !done.exists() {
        let _ = std::fs::remove_dir_all(&folder);
        fill(&folder)?;
        File::create(done)?;
    }
    Ok(folder)
}

/// Runs an installer under a spinner.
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

/// Installs Debian packages, where this user can. Tells whether it could try.
pub fn apt_get(packages: &[&str]) -> Result<bool> {
    if !crate::os::is_root() || which::which("apt-get").is_err() {
        return Ok(false);
    }
    std::fs::create_dir_all(cache())?;
    let turn = File::create(cache().join("apt.lock"))?;
    turn.lock()?;
    run(
        "Updating the package lists",
        Command::new("apt-get").arg("update"),
    )?;
    let mut install = Command::new("apt-get");
    install
        .args(["install", "-y", "--no-install-recommends"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive");
    run(&format!("Installing {}", packages.join(", ")), &mut install).map(|()| true)
}

/// The places that a `nats-server` can come from.
#[derive(Clone, Debug)]
pub struct NatsInstaller {
    /// Searched for `nats-server`, and for `go`.
    pub path: OsString,
    /// Where an installed server is kept.
    pub cache: PathBuf,
    /// The URL under which the makers' releases lie.
    pub releases: String,
}

impl Default for NatsInstaller {
    fn default() -> Self {
        Self {
            path: std::env::var_os("PATH").unwrap_or_default(),
            cache: cache(),
            releases: RELEASES.into(),
        }
    }
}

fn is_new_enough(server: &Path) -> bool {
    let version = || {
        let output =
            String::from_utf8(Command::new(server).arg("--version").output().ok()?.stdout).ok()?;
        let mut numbers = output
            .split_whitespace()
            .last()?
            .trim_start_matches('v')
            .split('.')
            .map(str::parse::<u32>);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    version().is_some_and(|version| version >= OLDEST)
}

impl NatsInstaller {
    /// The server on the path if it is 2.14 or later, else the cached one, else one built by Go, else a download.
    pub fn find(&self) -> Result<PathBuf> {
        let search = |program| {
            which::which_in_all(program, Some(&self.path), ".")
                .into_iter()
                .flatten()
        };
        if let Some(server) = search("nats-server").find(|server| is_new_enough(server)) {
            return Ok(server);
        }
        let folder = once(
            &self.cache,
            &format!("nats-server-{NATS_VERSION}"),
            |folder| {
                let module = format!("github.com/nats-io/nats-server/v2@{NATS_VERSION}");
                let what = format!("Building nats-server {NATS_VERSION} with Go");
                let folder = std::path::absolute(folder)?;
                match search("go").next().map(|go| {
                    run(
                        &what,
                        Command::new(go)
                            .args(["install", &module])
                            .env("GOBIN", &folder),
                    )
                }) {
                    Some(Ok(())) => Ok(()),
                    Some(Err(error)) => {
                        self.download(&folder).with_context(|| format!("{error:#}"))
                    }
                    None => self.download(&folder),
                }
            },
        );
        let folder = folder
            .context("nats-server could not be installed: put version 2.14 or later on PATH")?;
        Ok(folder.join("nats-server").with_extension(EXE_EXTENSION))
    }

    /// The name of this machine's archive in a release.
    pub fn archive() -> Result<String> {
        let system = match std::env::consts::OS {
            "macos" => "darwin",
            "windows" => bail!("on Windows it is only built with Go, and never downloaded"),
            system => system,
        };
        let processor = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => bail!("there is no release of nats-server for {other}"),
        };
        Ok(format!(
            "nats-server-{NATS_VERSION}-{system}-{processor}.tar.gz"
        ))
    }

    fn download(&self, folder: &Path) -> Result<()> {
        let name = Self::archive()?;
        eprintln!("Downloading {name} (only this once)");
        let sums = String::from_utf8(self.fetch("SHA256SUMS")?)?;
        let lines = sums
            .lines()
            .filter_map(|line| line.split_once(char::is_whitespace));
        let (expected, _) = { lines }
            .find(|(_, file)| file.trim().trim_start_matches('*') == name)
            .context("the release has no checksum for it")?;
        let archive = self.fetch(&name)?;
        ensure!(
            hex::encode(Sha256::digest(&archive)).eq_ignore_ascii_case(expected),
            "{name} does not match its checksum"
        );
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file()
                && entry
                    .path()?
                    .file_name()
                    .is_some_and(|file| file == "nats-server")
            {
                std::fs::create_dir_all(folder)?;
                return Ok(entry.unpack(folder.join("nats-server")).map(drop)?);
            }
        }
        bail!("{name} holds no nats-server")
    }

    #[allow(
        deprecated,
        reason = "`ring` is the provider that the rest of Pavane links"
    )]
    fn fetch(&self, file: &str) -> Result<Vec<u8>> {
        let _ = rustls::crypto::ring::default_provider().install_default();
        let url = format!("{}/{NATS_VERSION}/{file}", self.releases);
        let client = reqwest::blocking::Client::builder()
            .timeout(Duration::from_secs(600))
            .connect_timeout(Duration::from_secs(20));
        let response = client.build()?.get(&url).send()?.error_for_status()?;
        let progress = response
            .content_length()
            .map_or_else(ProgressBar::new_spinner, ProgressBar::new);
        let mut bytes = Vec::new();
        progress
            .wrap_read(response.take(MAX_DOWNLOAD_BYTES))
            .read_to_end(&mut bytes)?;
        progress.finish_and_clear();
        Ok(bytes)
    }
}
