//! Writes and opens fixtures: the data of a shop as a release left it, with sagas in flight.
//!
//! `tests/fixtures` has one for each stored format and each database.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use crate::load::Load;
use crate::system::{Database, System};
use crate::{books, http, source, wait_until};

/// How many orders a fixture holds.
pub const ORDERS: usize = 20;

/// Of the second half of the orders, these many are rejected by no step before `Ship`.
const WAITING_ORDERS: usize = 7;

/// `shipping` has a process of its own, so that it can be stopped while the others go on.
const REPLICAS: [&str; 3] = [
    "orders,inventory,payments,notifications,analytics",
    "shipping",
    "tracker",
];
const MAIN: usize = 0;
const SHIPPING: usize = 1;
const TRACKER: usize = 2;

/// How much of a fixture is put back.
#[derive(Clone, Copy, PartialEq)]
pub enum Restore {
    Everything,
    /// Only the data of NATS, so that each service must rebuild its store from its journal.
    OnlyNats,
}

/// Writes the fixture of a format. Half of its orders are settled. Of the others, those that no
/// earlier step rejects wait for `shipping`.
pub async fn write(format: u32, database: Database) {
    let mut shop = shop_without_expiry(database);
    shop.add(REPLICAS).await;
    books::seed(&shop).await;

    let first_half = Load::start(&shop, ORDERS / 2, 1, 30.0);
    books::check(&shop, first_half.end_at(ORDERS / 2).await).await;

    shop.process(SHIPPING).stop();
    Load::start(&shop, ORDERS, 1, 0.0).end_at(ORDERS).await;
    let waiting = shop.url("tracker", "/api/sagas?awaits=Ship");
    wait_until("the other orders wait for shipping", async || {
        let page = http::get(&waiting).await.body;
        page["sagas"].as_array().map(Vec::len) == Some(WAITING_ORDERS)
    })
    .await;

    assert!(shop.process(MAIN).stop().success());
    assert!(shop.process(TRACKER).stop().success());
    shop.nats[0].stop();

    if let Some(server) = &shop.postgres {
        let dump = server.program("pg_dump").arg("--no-owner").output();
        std::fs::write(shop.folder().join("stores.sql"), dump.unwrap().stdout).unwrap();
    }
    let mut tar = Command::new("tar");
    tar.args(["--exclude=*.log", "--numeric-owner", "-czf"]);
    tar.arg(archive_path(format, database));
    tar.arg("-C").arg(shop.folder()).arg(".");
    run(&mut tar);
}

/// Starts a shop on the fixture of a format.
pub async fn open(format: u32, database: Database, restore: Restore) -> System {
    let mut shop = shop_without_expiry(database);

    let member = match restore {
        Restore::Everything => ".",
        Restore::OnlyNats => "./nats",
    };
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(archive_path(format, database));
    tar.arg("-C").arg(shop.folder()).arg(member);
    shop.nats[0].kill();
    run(&mut tar);
    shop.nats[0].restart().unwrap();

    if let Some(server) = &shop.postgres
        && restore == Restore::Everything
    {
        let dump = File::open(shop.folder().join("stores.sql")).unwrap();
        let mut psql = server.program("psql");
        run(psql.args(["-X", "-v", "ON_ERROR_STOP=1"]).stdin(dump));
    }

    // A service whose store is gone asks before it rebuilds it. The tracker does not.
    for only in REPLICAS {
        let index = shop.define(only);
        if restore == Restore::Everything || index == TRACKER {
            shop.launch(index);
        } else {
            shop.launch_with_resume_code(index).await;
        }
    }
    shop.ready().await;
    shop
}

fn archive_path(format: u32, database: Database) -> PathBuf {
    let database = match database {
        Database::Sqlite => "sqlite",
        Database::Postgres | Database::PostgresBehindProxy => "postgres",
    };
    source(&format!("tests/fixtures/format-{format}-{database}.tar.gz"))
}

/// Nothing in a fixture may expire, however long ago it was written.
fn shop_without_expiry(database: Database) -> System {
    let mut shop = System::new(1, database);
    shop.set_variable("PAVANE_OUTBOX_RETENTION", "50y");
    shop.set_variable("PAVANE_STREAM_RETENTION", "50y");
    shop.set_variable("PAVANE_HORIZON", "51y");
    shop.deadline = "50y";
    shop
}

/// Runs a command that must succeed.
fn run(command: &mut Command) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
}
