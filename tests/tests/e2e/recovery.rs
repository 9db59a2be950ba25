//! The broker or a store loses data, under load and while one service is stopped.

use std::path::Path;

use pavane_dev::{Process, free_port};
use pavane_tests::books;
use pavane_tests::eventually;
use pavane_tests::load::Load;
use pavane_tests::system::Database;
use pavane_tests::system::{CHECKOUT, System, copy_folder};
use pavane_tests::wait_until;

// The indices of replicas, in the order of `CHECKOUT`.
const INVENTORY: usize = 1;
const PAYMENTS: usize = 2;
const SHIPPING: usize = 3;

/// Runs `before` early on, and `loss` once shipping has been stopped for a while. Then it checks
/// the books.
async fn survives(
    mut shop: System,
    before: impl AsyncFnOnce(&mut System),
    loss: impl AsyncFnOnce(&mut System),
) -> System {
    shop.add(CHECKOUT).await;
    books::seed(&shop).await;
    let load = Load::start(&shop, usize::MAX, 16, 0.1);
    load.advance(100).await;
    before(&mut shop).await;
    load.advance(150).await;
    shop.kill(SHIPPING);
    load.advance(100).await;
    loss(&mut shop).await;
    load.advance(100).await;
    shop.launch(SHIPPING);
    let orders = load.end_at(0).await;
    books::check(&shop, orders).await;
    shop
}

/// Calls `change` with each node's data folder, and a folder for a backup of it.
fn with_nats_stopped(shop: &mut System, change: impl Fn(&Path, &Path)) {
    for node in &mut shop.nats {
        node.kill();
    }
    for node in &shop.nats {
        change(&node.data(), &node.data().with_extension("old"));
    }
    for node in &mut shop.nats {
        node.restart().unwrap();
    }
}

async fn nats_rolled_back(nodes: usize) {
    let back_up = async |shop: &mut System| {
        with_nats_stopped(shop, copy_folder);
        eventually("NATS is back", async || {
            shop.operator().await.extent().await.ok()
        })
        .await;
    };
    survives(
        System::new(nodes, Database::Sqlite),
        back_up,
        async |shop| with_nats_stopped(shop, |data, old| copy_folder(old, data)),
    )
    .await;
}

async fn nats_deleted(nodes: usize) {
    survives(
        System::new(nodes, Database::Sqlite),
        async |_| {},
        async |shop| with_nats_stopped(shop, |data, _| std::fs::remove_dir_all(data).unwrap()),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_books_survive_a_rollback_of_one_node() {
    nats_rolled_back(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_books_survive_a_rollback_of_three_nodes() {
    nats_rolled_back(3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_books_survive_a_wipe_of_one_node() {
    nats_deleted(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_books_survive_a_wipe_of_three_nodes() {
    nats_deleted(3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_books_survive_deleted_streams_consumers_and_messages() {
    let before = async |shop: &mut System| {
        for stream in ["pavane-events", "pavane-journal-inventory"] {
            shop.jetstream().await.delete_stream(stream).await.unwrap();
        }
    };
    let loss = async |shop: &mut System| {
        let stream = shop
            .jetstream()
            .await
            .get_stream("pavane-events")
            .await
            .unwrap();
        stream.delete_consumer("payments").await.unwrap();
        for sequence in (1..stream.cached_info().state.last_sequence)
            .rev()
            .skip(20)
            .take(60)
        {
            stream.delete_message(sequence).await.unwrap();
        }
        // The journal that was deleted must be whole again.
        shop.kill(INVENTORY);
        std::fs::remove_dir_all(shop.folder().join("inventory")).unwrap();
        shop.launch_with_resume_code(INVENTORY).await;
    };
    survives(System::on_sqlite(), before, loss).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_store_is_deleted_and_the_one_that_it_replaced_is_fenced() {
    let loss = async |shop: &mut System| {
        shop.kill(INVENTORY);
        let folder = shop.folder();
        std::fs::rename(folder.join("inventory"), folder.join("replaced")).unwrap();
        shop.launch_with_resume_code(INVENTORY).await;
    };
    let mut shop = survives(System::on_sqlite(), async |_| {}, loss).await;

    let refusal = async |shop: &System, data: &str| {
        let mut command = shop.command("inventory", free_port().unwrap(), 0);
        let mut process = Process::start(
            command.arg("--data").arg(shop.folder().join(data)),
            &shop.folder().join(format!("{data}.log")),
        )
        .unwrap();
        assert_eq!(
            eventually("it ends", async || process.exited())
                .await
                .code(),
            Some(1)
        );
        process.log_tail()
    };
    let said = refusal(&shop, "second").await;
    assert!(said.contains("already running on another store"));

    shop.kill(INVENTORY);
    std::fs::create_dir(shop.folder().join("third")).unwrap();
    std::fs::rename(
        shop.folder().join("replaced"),
        shop.folder().join("third/inventory"),
    )
    .unwrap();
    let said = refusal(&shop, "third").await;
    assert!(said.contains("has been replaced by another"));
}

/// Calls `change` with the folder of the store, and a folder for a backup of it.
fn with_inventory_stopped(shop: &mut System, change: impl Fn(&Path, &Path)) {
    shop.kill(INVENTORY);
    change(
        &shop.folder().join("inventory"),
        &shop.folder().join("backup"),
    );
    shop.launch(INVENTORY);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_store_is_put_back_from_an_old_backup() {
    let back_up = async |shop: &mut System| {
        with_inventory_stopped(shop, copy_folder);
        shop.ready().await;
    };
    let shop = survives(System::on_sqlite(), back_up, async |shop| {
        with_inventory_stopped(shop, |store, backup| copy_folder(backup, store))
    })
    .await;
    assert!(shop.log(INVENTORY).contains("has caught up"));
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_stores_are_restored_from_a_dump_under_a_running_service_or_dropped() {
    let back_up = async |shop: &mut System| {
        let mut dump = shop.postgres().program("pg_dump");
        dump.args(["-Fc", "-n", "inventory", "-f", "dump"]);
        assert!(dump.status().unwrap().success());
    };
    let loss = async |shop: &mut System| {
        // The restore may deadlock with a turn and be the one to fail, so it is tried again.
        let restore = || {
            shop.postgres()
                .program("pg_restore")
                .args(["--clean", "--single-transaction", "-d", "postgres", "dump"])
                .status()
                .unwrap()
                .success()
        };
        assert!((0..10).any(|_| restore()));
        shop.kill(PAYMENTS);
        shop.postgres().sql("DROP SCHEMA payments CASCADE").unwrap();
        shop.launch_with_resume_code(PAYMENTS).await;
    };
    let shop = survives(System::on_postgres(), back_up, loss).await;
    assert!(shop.log(INVENTORY).contains("has caught up"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_is_rebuilt_from_a_snapshot_once_its_journal_is_trimmed() {
    let mut shop = System::on_sqlite();
    shop.set_variable("PAVANE_OUTBOX_RETENTION", "1s");
    let loss = async |shop: &mut System| {
        let jetstream = shop.jetstream().await;
        wait_until("the journal is trimmed", async || {
            let journal = jetstream.get_stream("pavane-journal-inventory").await;
            journal.is_ok_and(|journal| journal.cached_info().state.first_sequence > 1)
        })
        .await;
        shop.kill(INVENTORY);
        std::fs::remove_dir_all(shop.folder().join("inventory")).unwrap();
        shop.launch_with_resume_code(INVENTORY).await;
    };
    survives(shop, async |_| {}, loss).await;
}
