//! The `pavane` command.

mod check;
mod client;
mod doctor;
mod export;
mod flags;
mod import;
mod new;
mod output;
mod parked;
mod replay;
mod sagas;
mod serve;
mod stream;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use pavane::Config;
use pavane_tracker::flows;

use crate::client::TrackerClient;
use crate::output::Output;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The command was refused, or found problems.
const EXIT_FAILED: u8 = 1;
/// NATS, a database or the tracker cannot be reached.
const EXIT_UNREACHABLE: u8 = 3;

/// See, steer, replay and check Pavane sagas.
///
/// NATS is reached as a service reaches it, through NATS_URL and the other variables. Exit codes:
/// 0 done, 1 refused or problems found, 2 wrong usage, 3 a server cannot be reached.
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
    Tracker(serve::TrackerFlags),
    /// Run a gateway for services in other languages
    Gateway(serve::Gateway),
    /// Find, follow and steer sagas
    #[command(subcommand)]
    Sagas(sagas::Command),
    /// List and release work that waits for an operator
    #[command(subcommand)]
    Parked(parked::Command),
    /// Draw the flows of the running services
    Graph {
        /// The language to write the graph in
        #[arg(long, value_enum, default_value_t = GraphFormat::Mermaid, ignore_case = true)]
        format: GraphFormat,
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
    Export(export::Export),
    /// Publish the events of an export
    Import(import::Import),
    /// Create the event stream and the services' journals, for services that are not permitted to
    Streams {
        /// The services' names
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
enum GraphFormat {
    Mermaid,
    Dot,
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else {
        return ExitCode::SUCCESS;
    };
    // The reader of the output, such as `head`, has seen all that it wants.
    if let Some(error) = error.downcast_ref::<io::Error>()
        && error.kind() == io::ErrorKind::BrokenPipe
    {
        return ExitCode::SUCCESS;
    }

    eprintln!("error: {}", output::escape(&format!("{error:#}")));
    let is_transient = error
        .downcast_ref()
        .is_some_and(pavane::Error::is_transient);
    if is_transient || error.is::<reqwest::Error>() {
        ExitCode::from(EXIT_UNREACHABLE)
    } else {
        ExitCode::from(EXIT_FAILED)
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let output = Output {
        json: arguments.json,
    };
    // These two are made on demand, so that a command does not fail on a setting that it never
    // uses.
    let config = || read_config(arguments.nats.as_deref());
    let tracker = || TrackerClient::new(&arguments.tracker);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;

    match arguments.command {
        Command::New(new) => new.run(),
        Command::Dev(dev) => dev.run(config()?, &runtime),
        Command::Tracker(flags) => runtime.block_on(flags.run(config()?)),
        Command::Gateway(gateway) => gateway.run(config()?, &runtime),
        Command::Sagas(command) => runtime.block_on(command.run(&tracker()?, output)),
        Command::Parked(command) => runtime.block_on(command.run(&tracker()?, output)),
        Command::Graph { format } => runtime.block_on(print_graph(&config()?, format, output)),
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
                sql += &pavane_tracker::migration_sql(&schema)?;
            }
            output::print(&sql)
        }
        Command::Completions { shell } => print_completions(shell),
    }
}

fn read_config(nats_url: Option<&str>) -> Result<Config> {
    let mut config = Config::from_env()?;
    if let Some(url) = nats_url {
        config.nats.url = url.into();
    }
    Ok(config)
}

async fn print_graph(config: &Config, format: GraphFormat, output: Output) -> Result<()> {
    let operator = stream::connect(config).await?;
    let manifests = stream::manifests(&operator).await?;
    output.show(&manifests, || match format {
        GraphFormat::Mermaid => flows::mermaid(&manifests),
        GraphFormat::Dot => flows::dot(&manifests),
    })
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, so it does not write to standard output itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "pavane", &mut script);
    output::print(&String::from_utf8(script)?)
}
