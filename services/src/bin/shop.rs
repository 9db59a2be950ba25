//! The `shop` program. Its services are in `src/shop`.

use std::process::ExitCode;

use clap::Parser;
use pavane::{Config, Service, ServiceBuilder};
use pavane_examples::launch::{self, Options, Settings};
use pavane_examples::shop::{SERVICES, simulation, traffic};
use pavane_examples::simulate::Simulate;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A shop whose checkout is a saga across four services. With no flags it starts everything that
/// it needs.
#[derive(Parser)]
#[command(name = "shop", args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the shop in the simulator, under faults, and check its books
    Simulate(Simulate),
    /// Print the AsyncAPI document of the shop's events
    Asyncapi,
    /// Print what each service handles, for `pavane check`
    Manifest,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();

    let result = match arguments.command {
        None => launch::run("shop", &SERVICES, arguments.options, traffic::run),
        Some(Command::Simulate(simulate)) => simulate.run("shop", async |shop, sagas| {
            simulation::start_services(shop).await;
            simulation::place_orders_and_check(shop, sagas).await;
        }),
        Some(Command::Asyncapi) => {
            let document = pavane::asyncapi("Shop", env!("CARGO_PKG_VERSION"), &builders());
            println!("{document:#}");
            Ok(())
        }
        Some(Command::Manifest) => {
            println!("{:#}", pavane::manifests(&builders()));
            Ok(())
        }
    };
    launch::exit_code(result)
}

/// Every service with its handlers, not started. That is all that Pavane needs to describe them.
fn builders() -> Vec<ServiceBuilder> {
    let mut builders = Vec::new();
    for spec in SERVICES {
        let builder = Service::builder(spec.name, Config::default());
        builders.push((spec.handlers)(builder, &Settings::default()));
    }
    builders
}
