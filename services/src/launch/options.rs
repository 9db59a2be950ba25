//! The flags that both examples take.

use std::path::PathBuf;
use std::time::Duration;

use pavane::prelude::*;

use super::ServiceSpec;

/// The name by which `--only` selects the tracker.
pub(super) const TRACKER: &str = "tracker";

#[derive(clap::Args)]
pub struct Options {
    /// Where state lives
    #[arg(long, value_name = "DIR", env = "PAVANE_DATA")]
    pub(super) data: Option<PathBuf>,
    /// Use this NATS server instead of starting one
    #[arg(long, value_name = "URL", env = "NATS_URL", hide_env_values = true)]
    pub(super) nats: Option<String>,
    /// Use PostgreSQL, with a schema for each service
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    pub(super) postgres: Option<String>,
    /// Run only these services (`tracker` counts as one)
    #[arg(long, value_name = "a,b", value_delimiter = ',')]
    pub(super) only: Vec<String>,
    /// Where the services' routes listen
    #[arg(long, value_name = "ADDR")]
    pub(super) http: Option<String>,
    /// Where the tracker listens
    #[arg(long, value_name = "ADDR")]
    pub(super) tracker: Option<String>,
    /// The deadline of the sagas that this process starts
    #[arg(long, default_value = "30s", value_parser = pavane::parse_time_limit)]
    pub(super) deadline: Duration,
    /// Seed nothing and order nothing
    #[arg(long)]
    pub(super) no_traffic: bool,
}

impl Options {
    /// Trims and lowercases the names in `--only`, and refuses one that the example does not have.
    pub(super) fn validate_only(&mut self, specs: &[ServiceSpec]) -> Result<()> {
        let mut known: Vec<&str> = specs.iter().map(|spec| spec.name).collect();
        known.push(TRACKER);

        for name in &mut self.only {
            *name = name.trim().to_lowercase();
            if !known.contains(&name.as_str()) {
                let known = known.join(", ");
                return fatal(format!(
                    "--only names {name:?}, and the services are {known}"
                ));
            }
        }
        Ok(())
    }

    /// Whether this process runs the service, or the tracker, of this name.
    pub(super) fn selects(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|selected| selected == name)
    }
}
