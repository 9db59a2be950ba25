//! The `trip` program. Its services are in `src/trip`.

use std::process::ExitCode;

use clap::Parser;
use pavane_examples::launch::{self, Options};
use pavane_examples::simulate::Simulate;
use pavane_examples::trip::{SERVICES, simulation, traffic, validate_url_variables};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Books a hotel, a car and a flight side by side, and charges a sandbox card provider.
///
/// If billing and the provider run in separate processes, TRIP_PROVIDER_URL and TRIP_BILLING_URL
/// say where each is.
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

fn main() -> ExitCode {
    let arguments = Arguments::parse();

    let result = match arguments.command {
        None => run(arguments.options),
        Some(Command::Simulate(simulate)) => simulate.run("trip", simulation::book_trips_and_check),
    };
    launch::exit_code(result)
}

fn run(options: Options) -> pavane::Result<()> {
    validate_url_variables()?;
    launch::run("trip", &SERVICES, options, traffic::run)
}
