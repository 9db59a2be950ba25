//! Real processes on real servers.

mod answers;
mod bank;
mod command_lookup;
mod crashes;
mod databases;
mod deploy;
mod examples;
mod failover;
mod foreign;
mod formats;
mod gateway;
mod gateway_answers;
mod hosted;
mod http_limits;
mod identity;
mod install;
mod isolation;
mod nats_files;
mod overload;
mod poolers;
mod progress;
mod recovery;
mod refusals;
mod repair;
mod runtime;
mod secrets;
mod security;
mod shared_turns;
mod slow_sql;
mod streams;
mod telemetry;
mod tools;
mod tracker;
mod transactions;

use std::process::Output;

/// What a command printed, once it has exited with this code.
fn printed(output: Output, code: i32) -> String {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

fn checkout(customer: &str, country: &str, sku: &str, quantity: u64) -> serde_json::Value {
    serde_json::json!({ "customer": customer, "country": country, "lines": [{ "sku": sku, "quantity": quantity }] })
}
