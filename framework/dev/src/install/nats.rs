//! Finds a `nats-server` that is new enough, and installs one if there is none.

use std::env::consts::EXE_EXTENSION;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::GzDecoder;
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

use super::{cache, once, run};

/// The release that is installed when none is found.
pub const NATS_VERSION: &str = "v2.15.3";
/// The major and minor number of the oldest release that Pavane works with.
const OLDEST_VERSION: (u32, u32) = (2, 14);
const PROGRAM: &str = "nats-server";
const RELEASES: &str = "https://github.com/nats-io/nats-server/releases/download";
/// This is several times the size of any release.
const MAX_DOWNLOAD_BYTES: u64 = 200 << 20;

/// The places that a `nats-server` can come from.
#[derive(Clone, Debug)]
pub struct NatsInstaller {
    /// The folders to search for `nats-server` and for `go`, in the form of `PATH`.
    pub path: OsString,
    /// Where an installed server is kept.
    pub cache: PathBuf,
    /// The URL under which the NATS project publishes its releases.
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

impl NatsInstaller {
    /// Returns the first of these that can be had: a server on the path that is 2.14 or later, the
    /// cached server, a server built with Go, and a downloaded server.
    pub fn find(&self) -> Result<PathBuf> {
        if let Some(server) = self.search(PROGRAM).find(|server| is_new_enough(server)) {
            return Ok(server);
        }
        let name = format!("{PROGRAM}-{NATS_VERSION}");
        let folder = once(&self.cache, &name, |folder| self.install(folder))
            .context("nats-server could not be installed: put version 2.14 or later on PATH")?;
        Ok(folder.join(PROGRAM).with_extension(EXE_EXTENSION))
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
            "{PROGRAM}-{NATS_VERSION}-{system}-{processor}.tar.gz"
        ))
    }

    /// Every program of this name on the path.
    fn search(&self, program: &'static str) -> impl Iterator<Item = PathBuf> {
        which::which_in_all(program, Some(&self.path), ".")
            .into_iter()
            .flatten()
    }

    fn install(&self, folder: &Path) -> Result<()> {
        // Go accepts only an absolute `GOBIN`.
        let folder = std::path::absolute(folder)?;
        let Some(go) = self.search("go").next() else {
            return self.download(&folder);
        };
        match build_with_go(&go, &folder) {
            Ok(()) => Ok(()),
            // If the download fails too, the error tells of both failures.
            Err(error) => self.download(&folder).with_context(|| format!("{error:#}")),
        }
    }

    fn download(&self, folder: &Path) -> Result<()> {
        let name = Self::archive()?;
        eprintln!("Downloading {name} (only this once)");

        let checksums = String::from_utf8(self.fetch("SHA256SUMS")?)?;
        let expected =
            find_checksum(&checksums, &name).context("the release has no checksum for it")?;
        let archive = self.fetch(&name)?;
        let actual = hex::encode(Sha256::digest(&archive));
        ensure!(
            actual.eq_ignore_ascii_case(expected),
            "{name} does not match its checksum"
        );

        unpack_server(&name, &archive, folder)
    }

    /// Downloads one file of the release.
    #[allow(
        deprecated,
        reason = "`ring` is the provider that the rest of Pavane links"
    )]
    fn fetch(&self, file: &str) -> Result<Vec<u8>> {
        // This fails only if the process already has a provider, which is just as good.
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::blocking::Client::builder()
            .timeout(Duration::from_secs(600))
            .connect_timeout(Duration::from_secs(20))
            .build()?;
        let url = format!("{}/{NATS_VERSION}/{file}", self.releases);
        let response = client.get(&url).send()?.error_for_status()?;

        let progress = match response.content_length() {
            Some(length) => ProgressBar::new(length),
            None => ProgressBar::new_spinner(),
        };
        let mut bytes = Vec::new();
        progress
            .wrap_read(response.take(MAX_DOWNLOAD_BYTES))
            .read_to_end(&mut bytes)?;
        progress.finish_and_clear();
        Ok(bytes)
    }
}

fn is_new_enough(server: &Path) -> bool {
    version_of(server).is_some_and(|version| version >= OLDEST_VERSION)
}

/// The major and minor number of a server, which prints a line such as `nats-server: v2.15.3`.
fn version_of(server: &Path) -> Option<(u32, u32)> {
    let output = Command::new(server).arg("--version").output().ok()?;
    let printed = String::from_utf8(output.stdout).ok()?;
    let version = printed.split_whitespace().last()?.trim_start_matches('v');

    let mut numbers = version.split('.');
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some((major, minor))
}

fn build_with_go(go: &Path, folder: &Path) -> Result<()> {
    let module = format!("github.com/nats-io/nats-server/v2@{NATS_VERSION}");
    let mut command = Command::new(go);
    command.args(["install", &module]).env("GOBIN", folder);

    let what = format!("Building nats-server {NATS_VERSION} with Go");
    run(&what, &mut command)
}

/// Looks a file up in the output of `sha256sum`, which puts `*` before the name of a binary file.
fn find_checksum<'a>(checksums: &'a str, name: &str) -> Option<&'a str> {
    for line in checksums.lines() {
        if let Some((checksum, file)) = line.split_once(char::is_whitespace)
            && file.trim().trim_start_matches('*') == name
        {
            return Some(checksum);
        }
    }
    None
}

/// Writes the server from the archive called `name` into `folder`, and nothing else from it.
fn unpack_server(name: &str, archive: &[u8], folder: &Path) -> Result<()> {
    let mut archive = tar::Archive::new(GzDecoder::new(archive));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let is_file = entry.header().entry_type().is_file();
        if is_file && entry.path()?.file_name() == Some(OsStr::new(PROGRAM)) {
            std::fs::create_dir_all(folder)?;
            entry.unpack(folder.join(PROGRAM))?;
            return Ok(());
        }
    }
    bail!("{name} holds no nats-server")
}
