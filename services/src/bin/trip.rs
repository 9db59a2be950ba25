//! The travel agency.

use clap::Parser;
use pavane_examples::launch::{self, Options};
use pavane_examples::simulate::Simulate;
use pavane_examples::trip::{PARTS, check_variables, simulation, traffic};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Books a hotel, a car and a flight side by side, and charges a sandbox card provider.
///
/// If billing and the provider run in separate processes, TRIP_PROVIDER_URL and TRIP_BILLING_URL say where each is.
#[derive(Parser)]
#[command(name = "trip", args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the agency in the simulator, under faults, and check its books
    Simulate(Simulate),
}

fn main() -> std::process::ExitCode {
    launch::exit(match Arguments::parse() {
        Arguments {
            command: Some(Command::Simulate(simulate)),
            ..
        } => simulate.run("trip", simulation::trade),
        Arguments { options, .. } => {
            check_variables().and_then(|()| launch::run("trip", &PARTS, options, traffic::run))
        }
    })
}
