//! The `simulate` command of both examples.
//!
//! It runs the real handlers in Pavane's simulator, which needs no servers, keeps virtual time,
//! and injects the faults that a seed picks.

use pavane::prelude::*;
use pavane::testing::{Harness, Report, Simulation};
use serde_json::json;

#[derive(clap::Args)]
pub struct Simulate {
    /// The same seed gives the same run
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many sagas to start
    #[arg(long, default_value_t = 200)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    sagas: u32,
    /// Run this many seeds, from --seed on
    #[arg(long, default_value_t = 1)]
    seeds: u64,
}

impl Simulate {
    /// Runs the scenario for each seed, and prints a line of JSON for each. It fails at the first
    /// seed that breaks a promise. The scenario is told how many sagas to start.
    pub fn run(&self, program: &str, scenario: impl AsyncFn(&Harness, usize)) -> Result<()> {
        let sagas = self.sagas as usize;

        for offset in 0..self.seeds {
            let seed = self.seed.wrapping_add(offset);
            let report = Simulation::new(seed).run(async |harness| scenario(harness, sagas).await);
            print_report(&report)?;

            if !report.violations.is_empty() {
                return fatal(format!(
                    "to repeat this run: {program} simulate --seed {seed} --sagas {sagas}\n{}",
                    report.timeline
                ));
            }
        }
        Ok(())
    }
}

/// Prints the report with `violations` as a count, and their descriptions under `details`.
fn print_report(report: &Report) -> Result<()> {
    let mut line = serde_json::to_value(report)?;
    line["violations"] = json!(report.violations.len());
    line["details"] = json!(report.violations);
    println!("{line}");
    Ok(())
}
