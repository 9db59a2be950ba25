//! The shop and the trip, as their callers see them.

use pavane_dev::{Process, free_port};
use pavane_tests::http::Reply;
use pavane_tests::http::{self, client, get, put, send};
use pavane_tests::system::System;
use pavane_tests::{eventually, program};
use serde_json::{Value, json};

use crate::support::checkout;

async fn seeded_shop() -> System {
    let mut shop = System::on_sqlite();
    shop.add(["orders,inventory,payments,shipping,notifications,customers,analytics,tracker"])
        .await;
    put(
        &shop.url("orders", "/products/tea"),
        json!({ "price_cents": 100, "stock": 10 }),
    )
    .await;
    put(
        &shop.url("orders", "/accounts/acme"),
        json!({ "balance_cents": 700 }),
    )
    .await;
    shop
}

#[tokio::test]
async fn each_outcome_leaves_stock_and_money_right_and_the_tracker_agrees() {
    let shop = seeded_shop().await;
    let confirmed_id = "a%2Fb%20%E2%82%AC%00.%3E";
    let confirmed = checkout("acme", "NZ", "tea", 3);
    let mut two_lines = checkout("acme", "NZ", "tea", 5);
    two_lines["lines"] = json!([two_lines["lines"][0], two_lines["lines"][0]]);

    place_twice_and_check(&shop, confirmed_id, &confirmed, None).await;
    let rejected = [
        ("2", checkout("acme", "NZ", "coffee", 1), "unknown_product"),
        ("3", two_lines, "out_of_stock"),
        ("4", checkout("nobody", "NZ", "tea", 1), "unknown_customer"),
        ("5", checkout("acme", "NZ", "tea", 5), "insufficient_funds"),
        ("6", checkout("acme", " aq", "tea", 1), "address_refused"),
    ];
    for (id, order, reason) in rejected {
        place_twice_and_check(&shop, id, &order, Some(reason)).await;
    }

    let id_reused = put(&shop.url("orders", "/orders/2"), confirmed).await;
    assert_eq!(id_reused.status, 409);

    let mail = shop.url("notifications", &format!("/mails/{confirmed_id}"));
    assert_eq!(http::until(&mail, |_| true).await["sent"], 1);

    let sales = shop.url("analytics", "/analytics/products/tea");
    http::until(&sales, |sales| *sales == json!({ "orders": 1, "units": 3 })).await;

    assert_tracker_lists_and_finds_the_rejected_orders(&shop).await;
    assert_every_metric_of_the_alert_rules_is_exported(&shop).await;
}

/// Checks an order's outcome, that the books show only the one confirmed order of three teas, and
/// what the tracker shows.
async fn place_twice_and_check(shop: &System, id: &str, order: &Value, reason: Option<&str>) {
    for _ in 0..2 {
        let url = shop.url("orders", &format!("/orders/{id}?wait=60"));
        let Reply { status, body } = put(&url, order.clone()).await;
        assert_eq!(status, 200);
        assert_eq!(body["reason"], json!(reason));
        assert_eq!(body["status"] == "confirmed", reason.is_none());

        let reply = get(&shop.url("inventory", "/products/tea")).await;
        assert_eq!(
            reply.body,
            json!({ "price_cents": 100, "available": 7, "held": 0, "sold": 3 })
        );
        let reply = get(&shop.url("payments", "/accounts/acme")).await;
        assert_eq!(
            reply.body,
            json!({ "available_cents": 400, "held_cents": 0, "spent_cents": 300 })
        );
    }

    let status = match reason {
        None => "completed",
        Some(_) => "compensated",
    };
    let url = shop.url("tracker", &format!("/api/sagas/checkout/{id}"));
    let saga = http::until(&url, |saga| saga["status"] == status).await;
    assert_eq!(saga["events"][0]["name"], "orders.placed");
    assert_eq!(saga["steps"][3]["service"], "shipping");
    assert_eq!(saga["waiting_for"], json!([]));
}

async fn assert_tracker_lists_and_finds_the_rejected_orders(shop: &System) {
    let list = async |query: &str| {
        get(&shop.url("tracker", &format!("/api/sagas?{query}")))
            .await
            .body
    };

    let first_page = list("kind=checkout&status=compensated&limit=3").await;
    let cursor = first_page["next"].as_str().unwrap();
    let last_page = list(&format!("status=Compensated&cursor={cursor}")).await;

    let mut ids = Vec::new();
    for page in [&first_page, &last_page] {
        for saga in page["sagas"].as_array().unwrap() {
            ids.push(saga["id"].as_str().unwrap());
        }
    }
    assert_eq!(ids, ["6", "5", "4", "3", "2"]);
    assert_eq!(last_page["next"], Value::Null);

    // The search finds the customer "nobody".
    assert_eq!(list("q=NOBO").await["sagas"][0]["id"], "4");
}

async fn assert_every_metric_of_the_alert_rules_is_exported(shop: &System) {
    let metrics = http::get_text(&shop.url("orders", "/metrics"))
        .await
        .unwrap();
    let rules = std::fs::read_to_string(pavane_tests::source("deploy/alerts.yml")).unwrap();

    for word in rules.split(|char: char| !char.is_ascii_alphanumeric() && char != '_') {
        if word.starts_with("pavane_") || word.starts_with("messaging_") {
            assert!(
                metrics.contains(&format!("\n{word}{{")),
                "{word} is in the alert rules, and not among:\n{metrics}"
            );
        }
    }
}

#[tokio::test]
async fn a_malformed_request_gets_a_4xx_that_names_the_cause() {
    let shop = seeded_shop().await;
    let long = "x".repeat(257);
    let fine = checkout("acme", "NZ", "tea", 1).to_string();
    let lines = vec![json!({ "sku": &long[1..], "quantity": 1 }); 5000];
    let huge = json!({ "customer": "acme", "country": "NZ", "lines": lines }).to_string();
    let requests = [
        ("/orders/1", "{".into(), "EOF"),
        (
            "/orders/1",
            fine.replace("customer", "client"),
            "missing field `customer`",
        ),
        ("/orders/1", fine.replace(":1", ":-1"), "lines[0].quantity"),
        ("/orders/1", fine.replace(":1", ":0"), "lines[0].quantity"),
        ("/orders/1", fine.replace("NZ", "Antarctica"), "country"),
        ("/orders/1", fine.replace("acme", ""), "customer"),
        ("/orders/1?wait=soon", fine.clone(), "wait"),
        ("/orders/1", huge, "the limit is"),
        (&format!("/orders/{long}"), fine.clone(), "256 bytes"),
        ("/orders/%FF", fine.clone(), "UTF-8"),
        ("/nowhere", fine.clone(), "Not Found"),
    ];
    for (path, body, cause) in requests {
        let Reply {
            status,
            body: answer,
        } = send(client().put(shop.url("orders", path)).body(body)).await;
        assert!((400..500).contains(&status), "{path}: {status} {answer}");
        assert!(
            answer["error"].as_str().unwrap().contains(cause),
            "{path}: {status} {answer}"
        );
    }
    assert_eq!(get(&shop.url("orders", "/orders/1")).await.status, 404);

    let reply = get(&shop.url("tracker", "/api/sagas?limit=1001")).await;
    assert_eq!(reply.status, 400);

    let with_byte_order_mark = client()
        .put(shop.url("orders", "/orders/1?wait=60"))
        .body(format!("\u{feff}{fine}\r\n"));
    assert_eq!(send(with_byte_order_mark).await.body["status"], "confirmed");
}

#[tokio::test]
async fn a_customer_is_written_only_at_the_version_read_and_found_by_email() {
    let shop = seeded_shop().await;
    let write = async |email: &str, etag: Option<&str>| {
        let mut request = client()
            .put(shop.url("customers", "/customers/acme"))
            .json(&json!({ "name": "Acme", "email": email }));
        if let Some(etag) = etag {
            request = request.header("if-match", etag);
        }
        request.send().await.unwrap()
    };

    let created = write("old@example.com", None).await;
    let first_etag = created.headers()["etag"].to_str().unwrap();
    assert_eq!(write("blind@example.com", None).await.status(), 428);
    assert_eq!(
        write("New@Example.com", Some(first_etag)).await.status(),
        200
    );
    assert_eq!(
        write("stale@example.com", Some(first_etag)).await.status(),
        412
    );

    let reply = get(&shop.url("customers", "/customers?email=old@example.com")).await;
    assert_eq!(reply.body["customers"], json!([]));
    http::until(
        &shop.url("customers", "/customers?email=new@example.com"),
        |found| found["customers"][0]["id"] == "acme",
    )
    .await;
}

#[tokio::test]
async fn every_card_leaves_bookings_and_money_in_agreement() {
    let mut agency = System::on_sqlite();
    agency.example = "trip";
    agency.deadline = "8s";
    agency
        .add(["trips,hotel,car,flight,billing,provider"])
        .await;
    let url = |path: &str| agency.url("trips", path);
    for supplier in ["hotel", "car", "flight"] {
        put(
            &url(&format!("/capacity/{supplier}")),
            json!({ "available": 20 }),
        )
        .await;
    }

    // Each trip has a card, a number of seats, and the reason for which it must be cancelled.
    let trips = [
        ("ok", 2, None),
        ("webhook", 2, None),
        ("lost-reply", 2, None),
        ("declined", 2, Some("declined")),
        ("silent", 2, Some("deadline")),
        ("ok", 99, Some("no_seats")),
    ];
    let book_and_check = async |id: usize| {
        let (card, seats, reason) = trips[id];
        let request = json!({ "rooms": 1, "cars": 0, "seats": seats, "card": card });
        let trip = put(&url(&format!("/trips/{id}?wait=60")), request)
            .await
            .body;
        let charges = get(&url(&format!("/provider/charges/{id}"))).await.body;

        let (status, net_cents) = match reason {
            None => ("confirmed", 30_000),
            Some(_) => ("cancelled", 0),
        };
        assert_eq!(trip["status"], status);
        assert_eq!(trip["reason"].as_str(), reason);
        assert_eq!(charges["net_cents"], net_cents);
    };
    futures_util::future::join_all((0..trips.len()).map(book_and_check)).await;

    for (supplier, left) in [("hotel", 17), ("car", 20), ("flight", 14)] {
        let reply = get(&url(&format!("/capacity/{supplier}"))).await;
        assert_eq!(reply.body["available"], left);
    }
}

#[tokio::test]
async fn one_command_starts_everything_and_stops_its_server_on_exit() {
    let folder = tempfile::tempdir().unwrap();
    let tracker = format!("127.0.0.1:{}", free_port().unwrap());
    let mut command = program("shop");
    command
        .args(["--http", "127.0.0.1:0", "--tracker", &tracker, "--data"])
        .arg(folder.path());
    let mut shop = Process::start(&mut command, &folder.path().join("log")).unwrap();
    http::until(
        &format!("http://{tracker}/api/sagas?status=completed"),
        |page| page["sagas"][0].is_object(),
    )
    .await;
    assert!(shop.stop().success(), "{}", shop.log_tail());
    assert!(shop.log_tail().contains(&tracker), "{}", shop.log_tail());

    let nats = std::fs::read_to_string(folder.path().join("nats/url")).unwrap();
    eventually("NATS has stopped", async || {
        std::net::TcpStream::connect(nats.trim_start_matches("nats://")).err()
    })
    .await;
}
