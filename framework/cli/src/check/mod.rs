//! `pavane check`: what would go wrong if a build were deployed now.
//!
//! Three sets of manifests recur in this module. `running` is what the services last announced,
//! `build` is what is about to be deployed, and `after` is `running` with `build` laid over it.
//! Each check returns its problems as sentences.

mod contracts;
mod in_flight;
mod lookup;
mod placement;
mod schemas;
mod stranded;

use std::path::Path;

use anyhow::{Context, Result};
use pavane::Config;
use pavane::protocol::Json;
use pavane_tracker::flows::Manifests;

pub use self::contracts::mismatched;
use self::in_flight::InFlight;
pub use self::placement::unserved;
use crate::output::Output;
use crate::stream;

pub async fn run(config: &Config, file: &Path, output: Output) -> Result<()> {
    let build = read_build(file)?;
    let operator = stream::connect(config).await?;
    let running = stream::manifests(&operator).await?;
    let mut after = running.clone();
    after.extend(build.clone());
    let in_flight = InFlight::find(&operator, &running).await?;

    let problems = [
        unserved(&after),
        placement::moved(&running, &after),
        mismatched(&running, &after),
        schemas::breaking(&running, &build),
        stranded::known(&in_flight, &running, &after),
        stranded::possible(&in_flight, &running, &after),
    ]
    .concat();
    let report = format!(
        "Compared {} services with the {} that have run, and {} sagas in flight.\n",
        build.len(),
        running.len(),
        in_flight.sagas.len()
    );
    output.problems(&problems, &report)
}

fn read_build(file: &Path) -> Result<Manifests> {
    let text = if file == "-" {
        std::io::read_to_string(std::io::stdin())
    } else {
        std::fs::read_to_string(file)
    };
    let text = text.with_context(|| format!("{} cannot be read", file.display()))?;
    Json(text.into())
        .parse()
        .context("these are not a build's manifests")
}
