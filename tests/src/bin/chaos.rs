//! `cargo build --release --workspace && target/release/chaos`

use clap::Parser;

/// Kills, freezes and restarts real services, NATS nodes and PostgreSQL under load, and then checks the books.
#[derive(Parser)]
struct Arguments {
    /// At least this many sagas
    #[arg(long, default_value_t = 100_000)]
    sagas: usize,
    #[arg(long, default_value_t = 200)]
    faults: usize,
    /// Picks the victims
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[tokio::main]
async fn main() {
    let Arguments { sagas, faults, seed } = Arguments::parse();
    let sagas = pavane_tests::chaos::run(sagas, faults, seed).await;
    println!("{}", serde_json::json!({ "sagas": sagas, "faults": faults, "books": "exact" }));
}
