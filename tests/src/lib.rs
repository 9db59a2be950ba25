//! What the end-to-end tests, the `chaos` command and the benchmarks share.
//!
//! A [`system::System`] runs an example as real processes around real servers. A [`load::Load`]
//! places orders with it, and [`books::check`] then proves that none was lost or repeated.

pub mod books;
pub mod chaos;
pub mod fixture;
pub mod http;
pub mod load;
mod nats;
mod orders;
pub mod pooler;
pub mod system;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use pavane::{Config, Error, Service};

/// How long a test waits for a condition before it fails.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls `check` until it returns a value, and panics if it never does.
///
/// `what` completes the sentence "still waiting until ...".
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        pause_before_next_check(what, began).await;
    }
}

/// Like [`eventually`], for a condition that has no value to return.
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        pause_before_next_check(what, began).await;
    }
}

/// Short waits are checked often, and long ones seldom.
async fn pause_before_next_check(what: &str, began: Instant) {
    let waited = began.elapsed();
    assert!(
        waited < WAIT_TIMEOUT,
        "after {WAIT_TIMEOUT:?}, still waiting until {what}"
    );
    tokio::time::sleep((waited / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
}

/// Starts a service that must refuse to run until a person agrees, and then starts it again with
/// the resume code from that refusal.
pub async fn spawn_with_resume_code(
    mut config: Config,
    spawn: impl AsyncFn(Config) -> Result<Service, Error>,
) -> Result<Service, Error> {
    let first_start = spawn(config.clone()).await;
    let refusal = first_start.expect_err("it started without asking");
    let Some(code) = refusal.resume_code() else {
        panic!("it gave no code: {refusal}");
    };

    config.resume = Some(code.into());
    spawn(config).await
}

/// A command that runs one of the workspace's programs, from the same build as the caller.
pub fn program(name: &str) -> Command {
    // Cargo puts programs in the build's folder, and tests and examples one folder further down.
    let caller = std::env::current_exe().unwrap();
    let folders = caller.ancestors().skip(1).take(2);
    let mut candidates = folders.map(|folder| folder.join(name));
    let Some(path) = candidates.find(|path| path.is_file()) else {
        panic!("{name} is not built: pass --workspace to cargo");
    };

    // The developer's own settings must not point a test at their servers.
    let mut command = Command::new(path);
    for (variable, _) in std::env::vars() {
        if is_setting(&variable) {
            command.env_remove(variable);
        }
    }
    command
}

/// Whether an environment variable configures a service. `PAVANE_CACHE` only says where downloaded
/// servers are kept.
fn is_setting(variable: &str) -> bool {
    let prefixes = ["NATS_", "OTEL_", "DATABASE_URL", "PAVANE_"];
    variable != "PAVANE_CACHE" && prefixes.iter().any(|prefix| variable.starts_with(prefix))
}

/// The full path of a file that is given relative to the root of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
