//! The `chaos` command. It runs the workspace's other programs, so build them all first:
//!
//! `cargo build --release --workspace && target/release/chaos`

use clap::Parser;
use pavane_tests::chaos::Chaos;
use serde_json::json;

#[tokio::main]
async fn main() {
    let chaos = Chaos::parse();
    let faults = chaos.faults;

    // The run panics unless the books are exact.
    let tally = chaos.run().await;
    let report = json!({
        "sagas": tally.orders,
        "faults": faults,
        "lost_starts": tally.lost_starts,
        "books": "exact",
    });
    println!("{report}");
}
