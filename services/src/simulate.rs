//! The `simulate` command of both examples.

use pavane::prelude::*;
use pavane::testing::{Harness, Simulation};

#[derive(clap::Args)]
pub struct Simulate {
    /// The same seed gives the same run
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many sagas to start
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    sagas: u32,
    /// Run this many seeds, from --seed on
    #[arg(long, default_value_t = 1)]
    seeds: u64,
}

impl Simulate {
    /// Prints a line of JSON for each seed, and fails at the first that breaks a promise.
    pub fn run(&self, program: &str, scenario: impl AsyncFn(&Harness, usize)) -> Result<()> {
        for seed in (0..self.seeds).map(|offset| self.seed.wrapping_add(offset)) {
            let report = Simulation::new(seed)
                .run(async |harness| scenario(harness, self.sagas as usize).await);
            let mut line = serde_json::to_value(&report)?;
            (line["violations"], line["details"]) = (
                report.violations.len().into(),
                report.violations.clone().into(),
            );
            println!("{line}");
            if !report.violations.is_empty() {
                return fatal(format_args!(
                    "to repeat this run: {program} simulate --seed {seed} --sagas {}\n{}",
                    self.sagas, report.timeline
                ));
            }
        }
        Ok(())
    }
}
