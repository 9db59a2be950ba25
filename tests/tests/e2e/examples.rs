//! The shop and the trip, as their callers see them.

use pavane_dev::{Process, free_port};
use pavane_tests::http::{self, client, get, put, send};
use pavane_tests::system::System;
use pavane_tests::{eventually, program};
use serde_json::json;

use crate::checkout;

async fn shop() -> System {
    let mut shop = System::new(1, false);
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
    let shop = shop().await;
    let url = |path: &str| shop.url("orders", path);
    let mut twice = checkout("acme", "NZ", "tea", 5);
    twice["lines"] = json!([twice["lines"][0], twice["lines"][0]]);
    let orders = [
        (
            "a%2Fb%20%E2%82%AC%00.%3E",
            checkout("acme", "NZ", "tea", 3),
            json!(null),
        ),
        (
            "2",
            checkout("acme", "NZ", "coffee", 1),
            json!("unknown_product"),
        ),
        ("3", twice, json!("out_of_stock")),
        (
            "4",
            checkout("nobody", "NZ", "tea", 1),
            json!("unknown_customer"),
        ),
        (
            "5",
            checkout("acme", "NZ", "tea", 5),
            json!("insufficient_funds"),
        ),
        (
            "6",
            checkout("acme", " aq", "tea", 1),
            json!("address_refused"),
        ),
    ];
    for (id, order, reason) in &orders {
        for _repeat in 0..2 {
            let (status, answer) = put(&url(&format!("/orders/{id}?wait=60")), order.clone()).await;
            assert_eq!(
                (status, &answer["reason"], answer["status"] == "confirmed"),
                (200, reason, reason.is_null())
            );
            assert_eq!(
                get(&url("/products/tea")).await.1,
                json!({ "price_cents": 100, "available": 7, "held": 0, "sold": 3 })
            );
            assert_eq!(
                get(&url("/accounts/acme")).await.1,
                json!({ "available_cents": 400, "held_cents": 0, "spent_cents": 300 })
            );
        }
        let expected = if reason.is_null() {
            "completed"
        } else {
            "compensated"
        };
        let saga = http::until(
            &shop.url("tracker", &format!("/api/sagas/checkout/{id}")),
            |saga| saga["status"] == expected,
        )
        .await;
        assert_eq!(
            (
                &saga["events"][0]["name"],
                &saga["steps"][3]["service"],
                &saga["waiting_for"]
            ),
            (&json!("orders.placed"), &json!("shipping"), &json!([]))
        );
    }
    assert_eq!(put(&url("/orders/2"), orders[0].1.clone()).await.0, 409);
    assert_eq!(
        http::until(&url(&format!("/mails/{}", orders[0].0)), |_| true).await["sent"],
        1
    );
    http::until(&url("/analytics/products/tea"), |sales| {
        *sales == json!({ "orders": 1, "units": 3 })
    })
    .await;

    let page = get(&shop.url(
        "tracker",
        "/api/sagas?kind=checkout&status=compensated&limit=3",
    ))
    .await
    .1;
    let rest = get(&shop.url(
        "tracker",
        &format!(
            "/api/sagas?status=Compensated&cursor={}",
            page["next"].as_str().unwrap()
        ),
    ))
    .await
    .1;
    let ids = Vec::from_iter(
        [&page, &rest]
            .iter()
            .flat_map(|page| page["sagas"].as_array().unwrap())
            .map(|saga| saga["id"].as_str().unwrap()),
    );
    assert_eq!(
        (ids, &rest["next"]),
        (vec!["6", "5", "4", "3", "2"], &json!(null))
    );
    assert_eq!(
        get(&shop.url("tracker", "/api/sagas?q=NOBO")).await.1["sagas"][0]["id"],
        "4"
    );
    let metrics = client()
        .get(url("/metrics"))
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let rules = std::fs::read_to_string(pavane_tests::source("deploy/alerts.yml")).unwrap();
    let words = rules.split(|char: char| !char.is_ascii_alphanumeric() && char != '_');
    for name in words.filter(|word| word.starts_with("pavane_") || word.starts_with("messaging_")) {
        assert!(
            metrics.contains(&format!("\n{name}{{")),
            "{name} is in the alert rules, and not among:\n{metrics}"
        );
    }
}

#[tokio::test]
async fn a_malformed_request_gets_a_4xx_that_names_the_cause() {
    let shop = shop().await;
    let (long, fine) = (
        "x".repeat(257),
        checkout("acme", "NZ", "tea", 1).to_string(),
    );
    let huge = json!({ "customer": "acme", "country": "NZ", "lines": vec![json!({ "sku": &long[1..], "quantity": 1 }); 5000] }).to_string();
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
        let (status, answer) = send(client().put(shop.url("orders", path)).body(body)).await;
        assert!(
            (400..500).contains(&status) && answer["error"].as_str().unwrap().contains(cause),
            "{path}: {status} {answer}"
        );
    }
    assert_eq!(get(&shop.url("orders", "/orders/1")).await.0, 404);
    assert_eq!(
        get(&shop.url("tracker", "/api/sagas?limit=1001")).await.0,
        400
    );
    let with_mark = client()
        .put(shop.url("orders", "/orders/1?wait=60"))
        .body(format!("\u{feff}{fine}\r\n"));
    assert_eq!(send(with_mark).await.1["status"], "confirmed");
}

#[tokio::test]
async fn a_customer_is_written_only_at_the_version_read_and_found_by_email() {
    let shop = shop().await;
    let write = async |email: &str, tag: Option<&str>| {
        let request = client()
            .put(shop.url("customers", "/customers/acme"))
            .json(&json!({ "name": "Acme", "email": email }));
        let response = tag
            .into_iter()
            .fold(request, |request, tag| request.header("if-match", tag))
            .send()
            .await
            .unwrap();
        (
            response.status().as_u16(),
            response
                .headers()
                .get("etag")
                .map(|tag| tag.to_str().unwrap().to_owned()),
        )
    };
    let (_, first) = write("old@example.com", None).await;
    let statuses = [
        write("blind@example.com", None).await.0,
        write("New@Example.com", first.as_deref()).await.0,
        write("stale@example.com", first.as_deref()).await.0,
    ];
    assert_eq!(statuses, [428, 200, 412]);
    assert_eq!(
        get(&shop.url("customers", "/customers?email=old@example.com"))
            .await
            .1["customers"],
        json!([])
    );
    http::until(
        &shop.url("customers", "/customers?email=new@example.com"),
        |found| found["customers"][0]["id"] == "acme",
    )
    .await;
}

#[tokio::test]
async fn every_card_leaves_bookings_and_money_in_agreement() {
    let mut agency = System::new(1, false);
    (agency.example, agency.deadline) = ("trip", "8s");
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
    let trips = [
        ("ok", 2, None),
        ("webhook", 2, None),
        ("lost-reply", 2, None),
        ("declined", 2, Some("declined")),
        ("silent", 2, Some("deadline")),
        ("ok", 99, Some("no_seats")),
    ];
    futures_util::future::join_all(trips.iter().enumerate().map(
        async |(id, &(card, seats, reason))| {
            let trip = put(
                &url(&format!("/trips/{id}?wait=60")),
                json!({ "rooms": 1, "cars": 0, "seats": seats, "card": card }),
            )
            .await
            .1;
            assert_eq!(
                (trip["status"].as_str(), trip["reason"].as_str()),
                (Some(reason.map_or("confirmed", |_| "cancelled")), reason)
            );
            assert_eq!(
                get(&url(&format!("/provider/charges/{id}"))).await.1["net_cents"],
                reason.map_or(30_000, |_| 0)
            );
        },
    ))
    .await;
    for (supplier, left) in [("hotel", 17), ("car", 20), ("flight", 14)] {
        assert_eq!(
            get(&url(&format!("/capacity/{supplier}"))).await.1["available"],
            left
        );
    }
}

#[tokio::test]
async fn one_command_starts_everything_and_stops_its_server_on_exit() {
    let (folder, tracker) = (
        tempfile::tempdir().unwrap(),
        format!("127.0.0.1:{}", free_port().unwrap()),
    );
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
    assert!(
        shop.stop().success() && shop.log_tail().contains(&tracker),
        "{}",
        shop.log_tail()
    );
    let nats = std::fs::read_to_string(folder.path().join("nats/url")).unwrap();
    eventually("NATS has stopped", async || {
        std::net::TcpStream::connect(nats.trim_start_matches("nats://")).err()
    })
    .await;
}
