//! What the end-to-end tests, the chaos command and the benchmarks share: real processes, a load, and a checker.

pub mod books;
pub mod chaos;
pub mod fixture;
pub mod http;
mod load;
pub mod pooler;
pub mod system;

use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `check` gives something, and panics if it never does.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(
            began.elapsed() < PATIENCE,
            "after {PATIENCE:?}, still waiting until {what}"
        );
        tokio::time::sleep(
            (began.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(500)),
        )
        .await;
    }
}

/// Starts a service that must first refuse, and then again with the code that it gave.
pub async fn with_consent(
    mut config: pavane::Config,
    spawn: impl AsyncFn(pavane::Config) -> Result<pavane::Service, pavane::Error>,
) -> Result<pavane::Service, pavane::Error> {
    let refusal = spawn(config.clone())
        .await
        .expect_err("it started without asking");
    config.resume = Some(
        refusal
            .resume_code()
            .unwrap_or_else(|| panic!("it gave no code: {refusal}"))
            .into(),
    );
    spawn(config).await
}

/// One of the workspace's programs, from the same build as the caller.
pub fn program(name: &str) -> std::process::Command {
    let caller = std::env::current_exe().unwrap();
    let path = caller
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    let mut command = std::process::Command::new(
        path.unwrap_or_else(|| panic!("{name} is not built: pass --workspace to cargo")),
    );
    // The developer's own settings must not point a test at their servers.
    let is_setting = |name: &str| {
        ["NATS_", "OTEL_", "DATABASE_URL"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
            || (name.starts_with("PAVANE_") && name != "PAVANE_CACHE")
    };
    std::env::vars()
        .filter(|(name, _)| is_setting(name))
        .for_each(|(name, _)| _ = command.env_remove(name));
    command
}

/// A file of the checkout.
pub fn source(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(path)
}
