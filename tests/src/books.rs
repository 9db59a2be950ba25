//! The orders of a load, and a checker that reads the stream and the stores for itself. It does not ask the tracker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pavane::protocol::{RawVerdict, Signal, Topic};
use pavane::sqlx::{self, AssertSqlSafe};
use pavane::{Pool, ReadFrom};
use serde_json::{Value, json};

use crate::http;
pub use crate::load::{Load, Tally};
use crate::system::System;

const KEYS: usize = 8;
const PRICE: u64 = 250;
const PLENTY: u64 = 1 << 40;

/// Orders 6 to 9 of each ten meet a rejection.
pub(crate) fn order(number: usize) -> (Value, Value) {
    let (sku, customer) = (
        format!("sku-{}", number % KEYS),
        format!("customer-{}", number / 10 % KEYS),
    );
    let (mut order, reason) = (
        json!({ "customer": customer, "country": "NZ", "lines": [{ "sku": sku, "quantity": 2 }] }),
        number % 10,
    );
    match reason {
        6 => order["lines"][0]["quantity"] = (2 * PLENTY).into(),
        7 => order["customer"] = "nobody".into(),
        8 => order["customer"] = "broke".into(),
        9 => order["country"] = "AQ".into(),
        _ => {}
    }
    (
        order,
        json!(reason.checked_sub(6).map(|at| [
            "out_of_stock",
            "unknown_customer",
            "insufficient_funds",
            "address_refused"
        ][at])),
    )
}

fn is_confirmed(number: &usize) -> bool {
    number % 10 < 6
}

/// The status in which an order must end.
pub(crate) fn final_status(number: usize) -> &'static str {
    if is_confirmed(&number) {
        "confirmed"
    } else {
        "cancelled"
    }
}

pub async fn seed(system: &System) {
    for key in 0..KEYS {
        assert_eq!(
            http::put(
                &system.url("inventory", &format!("/products/sku-{key}")),
                json!({ "price_cents": PRICE, "stock": PLENTY })
            )
            .await
            .0,
            200
        );
        assert_eq!(
            http::put(
                &system.url("payments", &format!("/accounts/customer-{key}")),
                json!({ "balance_cents": PLENTY })
            )
            .await
            .0,
            200
        );
    }
    assert_eq!(
        http::put(
            &system.url("payments", "/accounts/broke"),
            json!({ "balance_cents": 1 })
        )
        .await
        .0,
        200
    );
}

/// A service's entities of one type, straight from its table.
pub async fn entities(system: &System, service: &str, entity: &str) -> BTreeMap<String, Value> {
    let select = AssertSqlSafe("SELECT key, value FROM pavane_record WHERE key >= $1 AND key < $2");
    let (from, to) = (
        format!("e{entity}\0").into_bytes(),
        format!("e{entity}\x01").into_bytes(),
    );
    let rows: Vec<(Vec<u8>, Vec<u8>)> = match Pool::for_service(service, &system.config()).unwrap()
    {
        Pool::Sqlite(pool) => sqlx::query_as(select)
            .bind(&from)
            .bind(to)
            .fetch_all(&pool)
            .await
            .unwrap(),
        Pool::Postgres(pool) => sqlx::query_as(select)
            .bind(&from)
            .bind(to)
            .fetch_all(&pool)
            .await
            .unwrap(),
        _ => unreachable!(),
    };
    rows.into_iter()
        .map(|(key, value)| {
            (
                String::from_utf8(key[from.len()..].into()).unwrap(),
                serde_json::from_slice(&value[4..]).unwrap(),
            )
        })
        .collect()
}

/// The distinct events of each thing that may happen only once, by order id and what it is.
async fn story(system: &System) -> Option<BTreeMap<(String, String), BTreeSet<uuid::Uuid>>> {
    let (operator, mut story) = (system.operator().await, BTreeMap::<_, BTreeSet<_>>::new());
    let mut reader = operator
        .read(ReadFrom::Beginning, &[] as &[&str])
        .await
        .ok()?;
    let mut reminders = BTreeSet::new();
    while !reader.is_at_end() {
        for event in reader
            .next()
            .await
            .ok()?
            .iter()
            .map(|message| message.event().unwrap())
        {
            // A step answers a verdict that is said again by saying again that it is settled.
            if matches!(event.topic(), Topic::Verdict(_)) {
                reminders.insert(event.id);
            }
            let is_repeat = event.cause.is_some_and(|cause| reminders.contains(&cause));
            let (Some(signal), Some(saga)) = (event.signal().unwrap(), event.saga) else {
                continue;
            };
            let what = match signal {
                Signal::Succeeded { step, .. } | Signal::Rejected { step, .. } => {
                    Some(format!("step {step}"))
                }
                Signal::Verdict { .. } => Some("verdict".into()),
                Signal::Completed(step) | Signal::Compensated(step) if !is_repeat => {
                    Some(format!("settled {step}"))
                }
                _ => None,
            };
            let end = signal
                .settled_verdict(&saga.plan)
                .map(|decision| format!("ended {}", *decision == RawVerdict::Commit));
            for what in what.into_iter().chain(end) {
                story
                    .entry((saga.id.to_string(), what))
                    .or_default()
                    .insert(event.id.0);
            }
        }
    }
    Some(story)
}

/// Waits until every order has ended, and checks that each was decided once and that the books are exact.
pub async fn check(system: &System, orders: usize) {
    let (mut ended, mut since) = (0, std::time::Instant::now());
    let story = loop {
        let story = story(system).await.unwrap_or_default();
        let has = |number: usize, what: &str| {
            story.contains_key(&(format!("order-{number}"), what.into()))
        };
        let open = Vec::from_iter((0..orders).filter(|number| {
            !(has(*number, "step 0")
                && has(*number, "verdict")
                && has(*number, &format!("ended {}", is_confirmed(number))))
        }));
        if open.is_empty() {
            break story;
        } else if orders - open.len() > ended {
            (ended, since) = (orders - open.len(), std::time::Instant::now());
        }
        assert!(
            since.elapsed().as_secs() < 90,
            "{} orders do not end as they should, such as order-{}",
            open.len(),
            open[0]
        );
        tokio::time::sleep(Duration::from_millis(500 + orders as u64 / 20)).await;
    };
    assert_eq!(
        story.iter().find(|(_, events)| events.len() > 1),
        None,
        "something was decided twice"
    );

    let found = entities(system, "orders", "order").await;
    assert_eq!(found.len(), orders);
    for number in 0..orders {
        let found = &found[&format!("order-{number}")];
        assert_eq!(
            (found["status"].as_str(), &found["reason"]),
            (Some(final_status(number)), &order(number).1)
        );
    }
    let (products, accounts) = (
        entities(system, "inventory", "product").await,
        entities(system, "payments", "account").await,
    );
    for key in 0..KEYS {
        let confirmed = |of: fn(usize) -> usize| {
            (0..orders)
                .filter(|number| is_confirmed(number) && of(*number) % KEYS == key)
                .count() as u64
        };
        let (sold, spent) = (
            2 * confirmed(|number| number),
            2 * PRICE * confirmed(|number| number / 10),
        );
        assert_eq!(
            products[&format!("sku-{key}")],
            json!({ "price_cents": PRICE, "available": PLENTY - sold, "held": 0, "sold": sold })
        );
        assert_eq!(
            accounts[&format!("customer-{key}")],
            json!({ "available_cents": PLENTY - spent, "held_cents": 0, "spent_cents": spent })
        );
    }
    assert_eq!(
        entities(system, "shipping", "parcel").await.len(),
        (0..orders).filter(is_confirmed).count()
    );
    assert!(entities(system, "inventory", "hold").await.is_empty());
}
