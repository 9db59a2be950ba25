//! Loads, clocks and meters.

use std::process::{Command, Stdio};
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use pavane::prelude::*;
use pavane::{CancellationToken, web};
use serde_json::Value;

pub const CALLERS: usize = 256;

pub fn per_second(count: usize, began: Instant) -> u64 {
    (count as f64 / began.elapsed().as_secs_f64()).round() as u64
}

/// Does something `count` times, and returns how many a second.
pub async fn rate<T>(
    count: usize,
    callers: usize,
    each: impl AsyncFn(usize) -> Result<T>,
) -> Result<u64> {
    let began = Instant::now();
    stream::iter(0..count)
        .map(|number| each(number))
        .buffer_unordered(callers)
        .try_for_each(async |_| Ok(()))
        .await?;
    Ok(per_second(count, began))
}

/// The median of three.
pub async fn median(mut measure: impl AsyncFnMut() -> Result<u64>) -> Result<u64> {
    let mut figures = [measure().await?, measure().await?, measure().await?];
    figures.sort_unstable();
    Ok(figures[1])
}

pub async fn millis<T>(work: impl Future<Output = Result<T>>) -> Result<u64> {
    let began = Instant::now();
    work.await.map(|_| began.elapsed().as_millis() as u64)
}

/// An id in no order, as callers' ids often are.
pub fn id() -> String {
    uuid::Uuid::from_u128(fastrand::u128(..)).to_string()
}

/// `VmRSS` or `VmHWM` of a process, which may be `self`.
pub fn megabytes(process: impl std::fmt::Display, field: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .ok_or("no such field")?;
    Ok(line
        .trim_matches([':', ' ', '\t', 'k', 'B'])
        .parse::<u64>()?
        / 1024)
}

/// The processor time of a process's threads.
pub fn processor_seconds(process: u32) -> Result<f64> {
    let mut nanos = 0;
    for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
        let times = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(nanos as f64 / 1e9)
}

/// The JSON that a command prints.
pub fn printed(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_slice(
        &command.stderr(Stdio::inherit()).output()?.stdout,
    )?)
}

pub async fn serve(routes: axum::Router) -> Result<String> {
    let listener = web::listen("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(web::serve(listener, routes, CancellationToken::new()));
    Ok(url)
}

pub async fn put(client: &reqwest::Client, url: String, body: &Value) -> Result<Value> {
    Ok(client
        .put(url)
        .json(body)
        .send()
        .await?
        .error_for_status()?
        .json()
        .await?)
}
