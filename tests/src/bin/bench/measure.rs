//! What the benchmarks measure with: rates, times, memory and processor time.

use std::process::{Command, Stdio};
use std::time::Instant;

use futures_util::{StreamExt, stream};
use pavane::prelude::*;
use pavane::{CancellationToken, web};
use serde_json::Value;

/// How many requests a benchmark keeps in flight, unless it says otherwise.
pub const CALLERS: usize = 256;

/// How many times [`median`] measures.
pub const ROUNDS: usize = 3;

pub fn per_second(count: usize, began: Instant) -> u64 {
    (count as f64 / began.elapsed().as_secs_f64()).round() as u64
}

/// Calls `operation` with each number below `count`, with `callers` calls in flight, and returns
/// how many calls finished per second.
pub async fn rate<T>(
    count: usize,
    callers: usize,
    operation: impl AsyncFn(usize) -> Result<T>,
) -> Result<u64> {
    let began = Instant::now();
    let mut results = stream::iter(0..count)
        .map(|number| operation(number))
        .buffer_unordered(callers);
    while let Some(result) = results.next().await {
        result?;
    }
    Ok(per_second(count, began))
}

pub async fn median(mut measure: impl AsyncFnMut() -> Result<u64>) -> Result<u64> {
    let mut figures = Vec::new();
    for _ in 0..ROUNDS {
        figures.push(measure().await?);
    }
    figures.sort_unstable();
    Ok(figures[ROUNDS / 2])
}

/// How many milliseconds the work takes.
pub async fn millis<T>(work: impl Future<Output = Result<T>>) -> Result<u64> {
    let began = Instant::now();
    work.await?;
    Ok(began.elapsed().as_millis() as u64)
}

/// Callers' ids often come in no order, which is the harder case for a store's index.
pub fn random_id() -> String {
    uuid::Uuid::from_u128(fastrand::u128(..)).to_string()
}

/// The memory that a process holds now.
pub fn resident_megabytes(process: u32) -> Result<u64> {
    status_megabytes(process, "VmRSS:")
}

/// The most memory that a process has ever held.
pub fn peak_megabytes(process: u32) -> Result<u64> {
    status_megabytes(process, "VmHWM:")
}

/// Reads a line such as `VmRSS:  2048 kB` from the status of a process.
fn status_megabytes(process: u32, label: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let Some(value) = status.lines().find_map(|line| line.strip_prefix(label)) else {
        return fatal(format!("the status of process {process} has no {label}"));
    };
    let kilobytes: u64 = value.trim_end_matches("kB").trim().parse()?;
    Ok(kilobytes / 1024)
}

/// The processor time that the threads of a process have used.
pub fn processor_seconds(process: u32) -> Result<f64> {
    let mut nanos = 0;
    for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
        let times = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        let running = times.split(' ').next().unwrap_or_default();
        nanos += running.parse::<u64>()?;
    }
    Ok(nanos as f64 / 1e9)
}

/// Runs a command, and returns the JSON that it prints.
pub fn printed_json(command: &mut Command) -> Result<Value> {
    let output = command.stderr(Stdio::inherit()).output()?;
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Serves routes on a free port for as long as the process runs, and returns their URL.
pub async fn serve(routes: axum::Router) -> Result<String> {
    let listener = web::listen("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(web::serve(listener, routes, CancellationToken::new()));
    Ok(url)
}

/// Sends a PUT that must succeed, and returns its answer.
pub async fn put(client: &reqwest::Client, url: String, body: &Value) -> Result<Value> {
    let response = client.put(url).json(body).send().await?;
    Ok(response.error_for_status()?.json().await?)
}
