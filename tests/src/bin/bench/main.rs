//! Pavane's own benchmarks, on real servers. `docs/performance.md` has the results.

mod examples;
mod features;
mod long;
mod measure;
mod scale;
mod shapes;
mod work;

use clap::Parser;
use pavane::prelude::*;
use serde_json::Value;

use crate::scale::Workload;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// With no command, each of these runs in a process of its own.
const ALL: &[&str] = &[
    "shape",
    "shape --keys 1",
    "shape --aborts",
    "shape --bytes 500000 --count 300 --callers 16",
    "shape --long --count 1500",
    "shape --postgres",
    "shape --postgres --replicas 3",
    "shape --nodes 3",
    "shop",
    "shop --lines 1000 --count 100 --callers 16",
    "tracing",
    "trip",
    "cli",
    "idle",
    "calls 1000",
    "gateway 20000",
    "waiting 100000",
    "tracker 1000000",
    "stored 1000000",
    "stored 1000000 --alone",
    "backlog 100000",
    "backlog 1000000",
    "store 100000",
    "store 1000000",
];

/// Times Pavane's features. Build first with `cargo build --release --workspace`.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    bench: Option<Bench>,
}

#[derive(clap::Subcommand)]
enum Bench {
    /// A saga between two services, in one of many shapes
    Shape(shapes::Shape),
    /// The shop's HTTP API, with the tracker on
    Shop(examples::OrderLoad),
    /// The shop with no tracing, and with every span exported
    Tracing,
    /// The trip's HTTP API, with the tracker on
    Trip,
    /// The `pavane` command, on a shop with few orders and with many
    Cli,
    /// The processor time of a shop with nothing to do
    Idle,
    /// Outside calls of 100 ms each
    Calls { count: usize },
    /// A step through the gateway, beside a native outside step
    Gateway { count: usize },
    /// What waiting sagas, each with a timer, cost other sagas
    Waiting { count: usize },
    /// The tracker's fold, and then its slowest page or search
    Tracker { count: usize },
    /// What stored sagas cost new ones, and a start
    Stored {
        count: usize,
        /// Sagas of one service that change no entity, so that its store is all the work
        #[arg(long)]
        alone: bool,
    },
    /// A handler and a view that catch up with a stream, beside a bare reader
    Backlog { count: usize },
    /// Rebuilding a store from its journal
    Store { count: usize },
    /// The part of a benchmark whose memory is measured by itself
    #[command(hide = true)]
    Apart { part: scale::Part, count: usize },
}

async fn run(bench: Bench) -> Result<Value> {
    match bench {
        Bench::Shape(shape) => shapes::run(shape).await,
        Bench::Shop(orders) => examples::shop(orders).await,
        Bench::Tracing => examples::tracing().await,
        Bench::Trip => examples::trip().await,
        Bench::Cli => examples::cli().await,
        Bench::Idle => examples::idle().await,
        Bench::Calls { count } => features::calls(count).await,
        Bench::Gateway { count } => features::gateway(count).await,
        Bench::Waiting { count } => scale::waiting(count).await,
        Bench::Tracker { count } => features::tracker(count).await,
        Bench::Stored { count, alone } => {
            let workload = if alone {
                Workload::OneService
            } else {
                Workload::TwoServices
            };
            scale::stored(count, workload).await
        }
        Bench::Backlog { count } => scale::backlog(count).await,
        Bench::Store { count } => scale::store(count).await,
        Bench::Apart { part, count } => scale::run_part(part, count).await,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Arguments::parse().bench {
        Some(bench) => println!("{}", run(bench).await?),
        None => run_all()?,
    }
    Ok(())
}

fn run_all() -> Result<()> {
    for arguments in ALL {
        let mut command = pavane_tests::program("bench");
        let figures = measure::printed_json(command.args(arguments.split(' ')))?;
        println!("{arguments}: {figures}");
    }
    Ok(())
}
