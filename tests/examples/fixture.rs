//! Writes the fixtures of a new format: `cargo build --workspace && cargo run -p pavane-tests --example fixture N`.

#[tokio::main]
async fn main() {
    let format = std::env::args()
        .nth(1)
        .and_then(|format| format.parse().ok())
        .expect("give the format's number");
    for has_postgres in [false, true] {
        pavane_tests::fixture::write(format, has_postgres).await;
    }
}
