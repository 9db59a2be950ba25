//! A shop's data as a release left it, with sagas in flight. `tests/fixtures` has one for each format and database.

use std::path::PathBuf;
use std::process::Command;

use crate::books::{self, Load};
use crate::system::System;
use crate::{eventually, http, source};

pub const ORDERS: usize = 20;
const SERVICES: [&str; 3] = [
    "orders,inventory,payments,notifications,analytics",
    "shipping",
    "tracker",
];

fn archive(format: u32, has_postgres: bool) -> PathBuf {
    source(&format!(
        "tests/fixtures/format-{format}-{}.tar.gz",
        if has_postgres { "postgres" } else { "sqlite" }
    ))
}

/// Nothing in it expires, however long ago it was written.
fn shop(has_postgres: bool) -> System {
    let mut shop = System::new(1, has_postgres);
    let ages = [
        ("PAVANE_OUTBOX_RETENTION", "50y"),
        ("PAVANE_STREAM_RETENTION", "50y"),
        ("PAVANE_HORIZON", "51y"),
    ];
    shop.environment
        .extend(ages.map(|(name, value)| (name.into(), value.into())));
    shop.deadline = "50y";
    shop
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Half of the orders are settled. Of the rest, those that nobody else rejects wait for shipping.
pub async fn write(format: u32, has_postgres: bool) {
    let mut shop = shop(has_postgres);
    shop.add(SERVICES).await;
    books::seed(&shop).await;
    books::check(
        &shop,
        Load::start(&shop, ORDERS / 2, 1, 30.0)
            .end_at(ORDERS / 2)
            .await,
    )
    .await;
    shop.process(1).stop();
    Load::start(&shop, ORDERS, 1, 0.0).end_at(ORDERS).await;
    let waiting = shop.url("tracker", "/api/sagas?awaits=Ship");
    eventually("they wait", async || {
        (http::get(&waiting).await.1["sagas"].as_array()?.len() == 7).then_some(())
    })
    .await;
    [0, 2]
        .into_iter()
        .for_each(|at| assert!(shop.process(at).stop().success()));
    shop.nats[0].stop();
    if let Some(server) = &shop.postgres {
        let dump = server
            .program("pg_dump")
            .arg("--no-owner")
            .output()
            .unwrap();
        std::fs::write(shop.folder().join("stores.sql"), dump.stdout).unwrap();
    }
    let mut tar = Command::new("tar");
    succeed(
        tar.args(["--exclude=*.log", "--numeric-owner", "-czf"])
            .arg(archive(format, has_postgres))
            .arg("-C")
            .arg(shop.folder())
            .arg("."),
    );
}

/// Starts the shop on a fixture. Without `has_stores`, only NATS's data is put back.
pub async fn open(format: u32, has_postgres: bool, has_stores: bool) -> System {
    let mut shop = shop(has_postgres);
    shop.nats[0].kill();
    let mut tar = Command::new("tar");
    succeed(
        tar.arg("-xf")
            .arg(archive(format, has_postgres))
            .arg("-C")
            .arg(shop.folder())
            .arg(if has_stores { "." } else { "./nats" }),
    );
    shop.nats[0].restart().unwrap();
    if let Some(server) = shop.postgres.as_ref().filter(|_| has_stores) {
        let dump = std::fs::File::open(shop.folder().join("stores.sql")).unwrap();
        succeed(
            server
                .program("psql")
                .args(["-X", "-v", "ON_ERROR_STOP=1"])
                .stdin(dump),
        );
    }
    for only in SERVICES {
        let at = shop.define(only);
        if has_stores || only == "tracker" {
            shop.launch(at);
        } else {
            shop.launch_with_consent(at).await;
        }
    }
    shop.ready().await;
    shop
}
