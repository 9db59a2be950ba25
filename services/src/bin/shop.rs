//! The shop.

use clap::Parser;
use pavane::{Config, Service};
use pavane_examples::launch::{self, Options, Setting};
use pavane_examples::shop::{PARTS, simulation, traffic};
use pavane_examples::simulate::Simulate;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A shop whose checkout is a saga across four services. With no flags it starts everything that it needs.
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

fn main() -> std::process::ExitCode {
    let Arguments { command, options } = Arguments::parse();
    let setting = Setting {
        deadline: Default::default(),
        url: String::new(),
    };
    let services = || {
        PARTS.map(|part| (part.handlers)(Service::builder(part.name, Config::default()), &setting))
    };
    let print = |document: serde_json::Value| {
        println!("{document:#}");
        Ok(())
    };
    launch::exit(match command {
        None => launch::run("shop", &PARTS, options, traffic::run),
        Some(Command::Asyncapi) => print(pavane::asyncapi(
            "Shop",
            env!("CARGO_PKG_VERSION"),
            &services(),
        )),
        Some(Command::Manifest) => print(pavane::manifests(&services())),
        Some(Command::Simulate(simulate)) => simulate.run("shop", async |shop, sagas| {
            simulation::open(shop).await;
            simulation::trade(shop, sagas).await;
        }),
    })
}
