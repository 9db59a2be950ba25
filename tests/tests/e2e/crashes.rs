//! Processes and servers that die under load.

use pavane_tests::books;
use pavane_tests::chaos::Chaos;
use pavane_tests::http;
use pavane_tests::load::Load;
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::wait_until;

#[tokio::test(flavor = "multi_thread")]
async fn with_thousands_in_flight_no_kill_loses_or_doubles_anything() {
    let mut shop = System::on_sqlite();
    shop.add(CHECKOUT).await;
    books::seed(&shop).await;

    // Starts need only the store, so orders pile up while NATS is down.
    shop.nats[0].kill();
    let load = Load::start(&shop, usize::MAX, 32, 0.0);
    load.advance(2000).await;
    let reply = http::get(&shop.url("orders", "/healthz")).await;
    assert_eq!(reply.body["orders"]["connected"], false);

    shop.nats[0].restart().unwrap();
    for index in 0..4 {
        load.advance(100).await;
        shop.launch(index);
    }
    load.advance(100).await;
    shop.nats[0].restart().unwrap();
    load.advance(100).await;
    let orders = load.end_at(0).await;
    books::check(&shop, orders).await;
    assert!(shop.process(0).stop().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn two_processes_share_one_sqlite_file() {
    let mut shop = System::on_sqlite();
    shop.add([CHECKOUT.join(",").as_str(); 2]).await;
    books::seed(&shop).await;
    let load = Load::start(&shop, 1000, 32, 30.0);
    books::check(&shop, load.end_at(1000).await).await;
    assert!(!(shop.log(0) + &shop.log(1)).contains("locked"));
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_on_postgres_and_a_cluster_keep_exact_books_through_each_fault() {
    let chaos = Chaos {
        sagas: 600,
        faults: 7,
        seed: 1,
        ..Chaos::default()
    };
    chaos.run().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_table_empties_again_once_its_rows_are_old() {
    let mut shop = System::on_postgres();
    shop.set_variable("PAVANE_OUTBOX_RETENTION", "2s");
    shop.set_variable("PAVANE_HORIZON", "15s");
    shop.add([CHECKOUT.join(",").as_str(); 3]).await;
    books::seed(&shop).await;
    let load = Load::start(&shop, 300, 16, 30.0);
    books::check(&shop, load.end_at(300).await).await;
    for service in CHECKOUT {
        let rows_besides_entities = format!(
            "SELECT
                (SELECT count(*) FROM {service}.pavane_record WHERE get_byte(key, 0) <> ascii('e'))
                + (SELECT count(*) FROM {service}.pavane_log)"
        );
        wait_until(&format!("{service} is pruned"), async || {
            let count = shop.postgres().sql(&rows_besides_entities);
            count.is_ok_and(|count| count.parse::<u32>().unwrap() < 15)
        })
        .await;
    }
    assert!((0..3).all(|index| !shop.log(index).contains("an attempt failed")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collector_that_never_answers_holds_nothing_up() {
    let mut shop = System::on_sqlite();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    shop.set_variable(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://{}", silent.local_addr().unwrap()),
    );
    shop.add([CHECKOUT.join(",").as_str()]).await;
    books::seed(&shop).await;

    // The spans of these orders are more than the exporter's queue holds.
    let load = Load::start(&shop, 600, 32, 30.0);
    books::check(&shop, load.end_at(600).await).await;
    assert!(shop.process(0).stop().success());
}
