//! Writes the fixtures of a new stored format, whose number is `N`:
//!
//! `cargo build --workspace && cargo run -p pavane-tests --example fixture N`

use pavane_tests::fixture;
use pavane_tests::system::Database;

#[tokio::main]
async fn main() {
    let argument = std::env::args().nth(1).unwrap_or_default();
    let format = argument.parse().expect("give the format's number");

    fixture::write(format, Database::Sqlite).await;
    fixture::write(format, Database::Postgres).await;
}
