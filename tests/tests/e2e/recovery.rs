//! The broker or a store loses data, under load and while one service is stopped.

use pavane_dev::{Process, free_port};
use pavane_tests::books::{self, Load};
use pavane_tests::eventually;
use pavane_tests::system::{CHECKOUT, System, copy};

const INVENTORY: usize = 1;
const SHIPPING: usize = 3;

/// Runs `before` early on, and `loss` once shipping has been stopped for a while. Then it checks the books.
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

fn with_nats_stopped(shop: &mut System, change: impl Fn(&std::path::Path, &std::path::Path)) {
    shop.nats.iter_mut().for_each(|node| node.kill());
    shop.nats
        .iter()
        .for_each(|node| change(&node.data(), &node.data().with_extension("old")));
    shop.nats
        .iter_mut()
        .for_each(|node| node.restart().unwrap());
}

async fn nats_rolled_back(nodes: usize) {
    let back_up = async |shop: &mut System| {
        with_nats_stopped(shop, copy);
        eventually("NATS is back", async || {
            shop.operator().await.extent().await.ok()
        })
        .await;
    };
    survives(System::new(nodes, false), back_up, async |shop| {
        with_nats_stopped(shop, |data, old| copy(old, data))
    })
    .await;
}

async fn nats_deleted(nodes: usize) {
    survives(
        System::new(nodes, false),
        async |_| {},
        async |shop| with_nats_stopped(shop, |data, _| std::fs::remove_dir_all(data).unwrap()),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_node_is_rolled_back() {
    nats_rolled_back(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_are_rolled_back() {
    nats_rolled_back(3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_node_is_wiped() {
    nats_deleted(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_are_wiped() {
    nats_deleted(3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_and_its_consumers_are_deleted_and_holes_made() {
    let jetstream = async |shop: &System| {
        async_nats::jetstream::new(async_nats::connect(shop.nats_url()).await.unwrap())
    };
    let before = async |shop: &mut System| {
        for stream in ["pavane-events", "pavane-journal-inventory"] {
            jetstream(shop).await.delete_stream(stream).await.unwrap();
        }
    };
    let loss = async |shop: &mut System| {
        let stream = jetstream(shop)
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
        shop.launch_with_consent(INVENTORY).await;
    };
    survives(System::new(1, false), before, loss).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_store_is_deleted_and_the_one_that_it_replaced_is_fenced() {
    let store = |shop: &System| {
        (
            shop.folder().join("inventory"),
            shop.folder().join("replaced"),
        )
    };
    let loss = async |shop: &mut System| {
        shop.kill(INVENTORY);
        std::fs::rename(store(shop).0, store(shop).1).unwrap();
        shop.launch_with_consent(INVENTORY).await;
    };
    let mut shop = survives(System::new(1, false), async |_| {}, loss).await;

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
    assert!(
        refusal(&shop, "second")
            .await
            .contains("already running on another store")
    );
    shop.kill(INVENTORY);
    std::fs::create_dir(shop.folder().join("third")).unwrap();
    std::fs::rename(store(&shop).1, shop.folder().join("third/inventory")).unwrap();
    assert!(
        refusal(&shop, "third")
            .await
            .contains("has been replaced by another")
    );
}

fn with_inventory_stopped(shop: &mut System, change: impl Fn(&std::path::Path, &std::path::Path)) {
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
        with_inventory_stopped(shop, copy);
        shop.ready().await;
    };
    let shop = survives(System::new(1, false), back_up, async |shop| {
        with_inventory_stopped(shop, |store, backup| copy(backup, store))
    })
    .await;
    assert!(shop.log(INVENTORY).contains("has caught up"));
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_stores_are_restored_from_a_dump_under_a_running_service_or_dropped() {
    let run = |shop: &System, program: &str, arguments: &[&str]| {
        assert!(
            shop.postgres
                .as_ref()
                .unwrap()
                .program(program)
                .args(arguments)
                .status()
                .unwrap()
                .success()
        )
    };
    let loss = async |shop: &mut System| {
        // The restore may lose a deadlock with a turn.
        let restore = || {
            shop.postgres
                .as_ref()
                .unwrap()
                .program("pg_restore")
                .args(["--clean", "--single-transaction", "-d", "postgres", "dump"])
                .status()
                .unwrap()
                .success()
        };
        assert!((0..10).any(|_| restore()));
        shop.kill(2);
        shop.postgres
            .as_ref()
            .unwrap()
            .sql("DROP SCHEMA payments CASCADE")
            .unwrap();
        shop.launch_with_consent(2).await;
    };
    let shop = survives(
        System::new(1, true),
        async |shop| run(shop, "pg_dump", &["-Fc", "-n", "inventory", "-f", "dump"]),
        loss,
    )
    .await;
    assert!(shop.log(INVENTORY).contains("has caught up"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_is_rebuilt_from_a_snapshot_once_its_journal_is_trimmed() {
    let mut shop = System::new(1, false);
    shop.environment
        .push(("PAVANE_OUTBOX_RETENTION".into(), "1s".into()));
    let loss = async |shop: &mut System| {
        let jetstream =
            async_nats::jetstream::new(async_nats::connect(shop.nats_url()).await.unwrap());
        let first = async || {
            Some(
                jetstream
                    .get_stream("pavane-journal-inventory")
                    .await
                    .ok()?
                    .cached_info()
                    .state
                    .first_sequence,
            )
        };
        eventually("the journal is trimmed", async || {
            first().await.filter(|&first| first > 1)
        })
        .await;
        shop.kill(INVENTORY);
        std::fs::remove_dir_all(shop.folder().join("inventory")).unwrap();
        shop.launch_with_consent(INVENTORY).await;
    };
    survives(shop, async |_| {}, loss).await;
}
