//! A database that goes back in time catches up, and loses no event.

mod catch_up;
mod crash_recovery;
mod own_tables;
mod under_load;

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use pavane::prelude::*;
use pavane::sqlx::postgres::PgPoolOptions;
use pavane::sqlx::{self, Executor, PgConnection};
use pavane::{Config, Error, Status, Verdict};
use pavane_dev::{Nats, Postgres, free_port};
use pavane_tests::books;
use pavane_tests::chaos::{Chaos, Fault};
use pavane_tests::load::Load;
use pavane_tests::system::Database;
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::wait_until;
use pavane_tests::{eventually, spawn_with_resume_code};

use crate::support::{postgres_pool, printed};

#[derive(Event, Serialize, Deserialize)]
#[event("coin.dropped")]
struct CoinDropped;

#[derive(Event, Serialize, Deserialize)]
#[event("deposit.asked")]
struct DepositAsked;

#[derive(Event, Serialize, Deserialize)]
#[event("deposit.booked")]
struct DepositBooked;

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("coins")]
struct Coins(u32);

saga! { Deposit { Book: DepositAsked => DepositBooked, pivot; } }

struct Till;

#[pavane::handlers]
impl Till {
    #[on]
    fn count(&self, _coin: &CoinDropped, #[key("all")] coins: &mut One<Coins>) {
        coins.or_default().0 += 1;
    }

    #[step(Deposit::Book, compensate = none)]
    fn book(
        &self,
        _asked: &DepositAsked,
        #[key("all")] coins: &mut One<Coins>,
    ) -> Outcome<DepositBooked> {
        coins.or_default().0 += 1;
        Ok(DepositBooked)
    }
}

async fn spawn_till(config: Config) -> Result<Service, Error> {
    Service::builder("till", config).handle(Till).spawn().await
}

async fn deposit(till: &Service, id: &str) -> Result<()> {
    let verdict = till
        .start::<Deposit>(id, &DepositAsked)
        .await?
        .settled()
        .await?;
    assert!(matches!(verdict, Verdict::Committed));
    Ok(())
}

/// Repeats a request for as long as its error says to try again, and panics on any other error.
async fn retry_while_transient<T>(ask: impl AsyncFn() -> Result<T, Error>) -> T {
    eventually("it answers", async || match ask().await {
        Ok(answer) => Some(answer),
        Err(error) if error.is_transient() => None,
        Err(error) => panic!("{error}"),
    })
    .await
}

async fn coins(till: &Service) -> u32 {
    retry_while_transient(async || till.get::<Coins>("all").await)
        .await
        .map_or(0, |coins| coins.value.0)
}

async fn is_committed(till: &Service, id: &str) -> bool {
    matches!(
        retry_while_transient(async || till.status::<Deposit>(id).await).await,
        Some(Status::Settled(Verdict::Committed))
    )
}

fn signal(name: &str, process: &str) {
    let status = Command::new("kill").args([name, process]).status();
    assert!(status.unwrap().success());
}

/// A standby that has nothing of what is committed from now on.
fn promoted_standby(system: &mut System) -> Postgres {
    let standby = system.postgres_mut().standby().unwrap();
    standby.promote().unwrap();
    standby
}

/// Makes NATS refuse messages on this subject, and on no other. The first call replaces the server,
/// and later calls make it reload its rules.
fn refuse_subject(system: &mut System, subject: &str) {
    let file = system.folder().join("refusing.conf");
    let is_in_place = file.exists();
    let user = format!(
        "{{ user: till, password: till, permissions: {{ publish: {{ deny: [{subject:?}] }} }} }}"
    );
    let rules = format!(
        "jetstream {{ store_dir: $NATS_DATA }}\nno_auth_user: till\n\
         authorization {{ users: [{user}] }}"
    );
    std::fs::write(&file, rules).unwrap();
    if is_in_place {
        signal("-HUP", &system.nats[0].process().unwrap().id().to_string());
    } else {
        let server = Nats::new(&system.folder().join("refusing"), free_port().unwrap());
        system.nats[0] = server
            .with(["-c".into(), file.display().to_string()])
            .started()
            .unwrap();
    }
}

/// Waits until no commit of the till can reach its journal.
async fn block_journal(system: &mut System) {
    refuse_subject(system, "pavane.journal.till");
    let log = system.folder().join("refusing/nats.log");
    wait_until("NATS has reloaded its rules", async || {
        let log = std::fs::read_to_string(&log).unwrap_or_default();
        log.contains("Reloaded server configuration")
    })
    .await;
}
