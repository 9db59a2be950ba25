//! The `pavane` command.

mod check;
mod client;
mod doctor;
mod new;
mod output;
mod parked;
mod replay;
mod sagas;
mod serve;
mod stream;
mod transfer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use pavane::Config;

use crate::client::Tracker;
use crate::output::Output;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// See, steer, replay and check Pavane sagas.
///
/// NATS is reached as a service reaches it, through NATS_URL and the other variables. Exit codes: 0 done, 1 refused or
/// problems found, 2 wrong usage, 3 a server cannot be reached.
#[derive(Parser)]
#[command(name = "pavane", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    json: bool,
    /// The NATS server
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "NATS_URL",
        hide_env_values = true
    )]
    nats: Option<String>,
    /// The tracker, for `sagas` and `parked`. Its token is read from PAVANE_TRACKER_TOKEN
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "PAVANE_TRACKER_URL",
        default_value = "http://127.0.0.1:8090",
        hide_env_values = true
    )]
    tracker: String,
}

#[derive(Subcommand)]
enum Command {
    /// Write a working project: two services, a saga and its tests
    New(new::New),
    /// Run NATS, the tracker, and Jaeger if it is installed
    Dev(serve::Dev),
    /// Run the tracker
    Tracker(serve::Tracking),
    /// Run a gateway for services in other languages
    Gateway(serve::Gateway),
    /// Find, follow and steer sagas
    #[command(subcommand)]
    Sagas(sagas::Command),
    /// List and release work that waits for a person
    #[command(subcommand)]
    Parked(parked::Command),
    /// Draw the flows of the running services
    Graph {
        #[arg(long, value_enum, default_value_t = Format::Mermaid, ignore_case = true)]
        format: Format,
    },
    /// Look for trouble in NATS and the services
    Doctor,
    /// Compare a build with what is running and in flight, before it is deployed
    Check {
        /// The output of `pavane::manifests`, or - for standard input
        manifests: PathBuf,
    },
    /// Offer history to a view or a handler again
    Replay(replay::Replay),
    /// Write the event stream as JSON Lines
    Export(transfer::Export),
    /// Publish the events of an export
    Import(transfer::Import),
    /// Create the event stream and the services' journals, for services that may not
    Streams {
        #[arg(required = true)]
        services: Vec<String>,
    },
    /// Print the SQL that creates or upgrades Pavane's tables on PostgreSQL
    Migrations {
        /// The schema, which is the service's name unless PAVANE_SCHEMA says otherwise
        schema: String,
        /// The format that the tables have now
        #[arg(long, default_value_t = 0)]
        from: usize,
        /// Add the tracker's own tables. A schema named `tracker` gets them anyway
        #[arg(long)]
        with_tracker: bool,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Mermaid,
    Dot,
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else {
        return ExitCode::SUCCESS;
    };
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", output::text(&format!("{error:#}")));
    let is_unreachable = error.is::<reqwest::Error>()
        || error
            .downcast_ref()
            .is_some_and(pavane::Error::is_transient);
    ExitCode::from(if is_unreachable { 3 } else { 1 })
}

fn run(
    Arguments {
        command,
        json,
        nats,
        tracker,
    }: Arguments,
) -> Result<()> {
    let output = Output { json };
    let config = || {
        let mut config = Config::from_env()?;
        nats.iter().for_each(|url| config.nats.url.clone_from(url));
        anyhow::Ok(config)
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    match command {
        Command::New(new) => new.run(),
        Command::Dev(dev) => dev.run(config()?, &runtime),
        Command::Tracker(tracking) => runtime.block_on(tracking.run(config()?, None)),
        Command::Gateway(gateway) => gateway.run(config()?, &runtime),
        Command::Sagas(command) => runtime.block_on(command.run(&Tracker::new(&tracker)?, output)),
        Command::Parked(command) => runtime.block_on(command.run(&Tracker::new(&tracker)?, output)),
        Command::Graph { format } => {
            let manifests = runtime
                .block_on(async { stream::manifests(&stream::connect(&config()?).await?).await })?;
            let draw = if matches!(format, Format::Dot) {
                pavane_tracker::dot
            } else {
                pavane_tracker::mermaid
            };
            output.show(&manifests, || draw(&manifests))
        }
        Command::Doctor => runtime.block_on(doctor::run(&config()?, output)),
        Command::Check { manifests } => {
            runtime.block_on(check::run(&config()?, &manifests, output))
        }
        Command::Replay(replay) => runtime.block_on(replay.run(&config()?, output)),
        Command::Export(export) => runtime.block_on(export.run(&config()?)),
        Command::Import(import) => runtime.block_on(import.run(&config()?, output)),
        Command::Streams { services } => runtime.block_on(stream::create(&config()?, &services)),
        Command::Migrations {
            schema,
            from,
            with_tracker,
        } => {
            let mut sql = pavane::migration_sql(&schema, from)?;
            if with_tracker || schema == "tracker" {
                sql += &pavane_tracker::migration_sql(&schema);
            }
            output::print(&sql)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pavane", &mut script);
            output::print(&String::from_utf8(script)?)
        }
    }
}
