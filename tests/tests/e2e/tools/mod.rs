//! The tracker and the `pavane` command see what only the stores still know, and tell a discarded
//! compensation from one that ran.

mod beyond_the_stream;
mod parked_work;

use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use pavane::admin::Unanswered;
use pavane::prelude::*;
use pavane::protocol::{Action, OperatorCommand, Resolution, Target};
use pavane::{Config, Status};
use pavane_tests::eventually;
use pavane_tests::http::{self, client, get, send};
use pavane_tests::system::Database;
use pavane_tests::system::System;
use pavane_tests::wait_until;
use serde_json::{Value, json};

use crate::support::printed;

#[derive(Event, Serialize, Deserialize)]
#[event("loans.wanted")]
struct Wanted(String);

#[derive(Event, Serialize, Deserialize)]
#[event("loans.opened")]
struct Opened(String);

#[derive(Event, Serialize, Deserialize)]
#[event("vault.held")]
struct Held(String);

#[derive(Event, Serialize, Deserialize)]
#[event("loans.approved")]
struct Approved;

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("loans.refused")]
struct Refused {
    #[event(secret)]
    passport: String,
}

saga! {
    Loan(deadline = "30days") {
        Open:    Wanted => Opened;
        Hold:    Opened => Held;
        Approve: Held   => Approved | Refused;
    }
}

struct Loans;

#[pavane::handlers]
impl Loans {
    #[step(Loan::Open, compensate = none)]
    fn open(&self, wanted: &Wanted) -> Outcome<Opened> {
        Ok(Opened(wanted.0.clone()))
    }

    #[step(Loan::Approve, compensate = none)]
    fn approve(&self, held: &Held) -> Deferred<Approved, Refused> {
        if held.0 == "refused" {
            reject(Refused {
                passport: "X-4711".into(),
            })
        } else {
            wait()
        }
    }
}

struct Vault;

#[pavane::handlers]
impl Vault {
    #[step(Loan::Hold, complete = pay_out, compensate = release)]
    fn hold(&self, opened: &Opened) -> Outcome<Held> {
        match opened.0.as_str() {
            "broken" => fatal("é".repeat(2000)),
            script => Ok(Held(script.into())),
        }
    }

    fn pay_out(&self) {}

    fn release(&self, held: &Held) -> Result<()> {
        if held.0 == "refused" {
            fatal("the vault is locked")
        } else {
            Ok(())
        }
    }
}

async fn spawn_bank(config: Config) -> (Service, Service) {
    let loans = Service::builder("loans", config.clone())
        .handle(Loans)
        .spawn()
        .await
        .unwrap();
    let vault = Service::builder("vault", config)
        .handle(Vault)
        .spawn()
        .await
        .unwrap();
    (loans, vault)
}

fn pavane(system: &System, arguments: &str, exit_code: i32) -> String {
    let arguments: Vec<&str> = arguments.split(' ').collect();
    printed(system.pavane(&arguments), exit_code)
}

/// Runs `pavane check` on the bank's manifests after an edit.
fn check(system: &System, exit_code: i32, edit: impl FnOnce(&mut Value)) -> String {
    let mut build = pavane::manifests(&[
        Service::builder("loans", system.config()).handle(Loans),
        Service::builder("vault", system.config()).handle(Vault),
    ]);
    edit(&mut build);
    let file = system.folder().join("build.json");
    std::fs::write(&file, build.to_string()).unwrap();
    printed(system.pavane(&["check", file.to_str().unwrap()]), exit_code)
}

fn drop_compensation(build: &mut Value) {
    build["vault"]["handlers"][0]["contract"]["compensate"] = false.into();
}
