//! Seeds a shop for a load, and checks its books afterwards.
//!
//! The checker reads the stream and the stores for itself, so it does not depend on the tracker or
//! on the shop's routes being right.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use pavane::protocol::{RawVerdict, Signal, Topic};
use pavane::sqlx::{self, AssertSqlSafe};
use pavane::{Pool, ReadFrom};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::orders::{KEYS, Order, PLENTY, PRICE_CENTS, QUANTITY};
use crate::system::System;
use crate::{WAIT_TIMEOUT, http};

/// Lists the products and opens the accounts that the orders of a load use.
pub async fn seed(system: &System) {
    for key in 0..KEYS {
        let product = system.url("inventory", &format!("/products/sku-{key}"));
        let listing = json!({ "price_cents": PRICE_CENTS, "stock": PLENTY });
        assert_eq!(http::put(&product, listing).await.status, 200);

        set_balance(system, &format!("customer-{key}"), PLENTY).await;
    }
    set_balance(system, "broke", 1).await;
}

async fn set_balance(system: &System, customer: &str, cents: u64) {
    let account = system.url("payments", &format!("/accounts/{customer}"));
    let reply = http::put(&account, json!({ "balance_cents": cents })).await;
    assert_eq!(reply.status, 200);
}

/// Waits until the first `count` orders of a load are settled. Then it checks that nothing happened
/// twice to any of them, and that the books are exact.
pub async fn check(system: &System, count: usize) {
    let orders: Vec<Order> = (0..count).map(|number| Order { number }).collect();

    let history = wait_until_settled(system, &orders).await;
    let repeated = history.events.iter().find(|(_, ids)| ids.len() > 1);
    assert_eq!(repeated, None, "something was decided twice");

    check_orders(system, &orders).await;

    let confirmed: Vec<Order> = orders
        .into_iter()
        .filter(|order| order.is_confirmed())
        .collect();
    check_products(system, &confirmed).await;
    check_accounts(system, &confirmed).await;

    let parcels = entities(system, "shipping", "parcel").await;
    assert_eq!(parcels.len(), confirmed.len());
    assert!(entities(system, "inventory", "hold").await.is_empty());
}

/// Something that may happen only once in a saga. A step is named by its place in the plan.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Milestone {
    /// The step succeeded or rejected.
    StepAnswered(usize),
    Verdict,
    /// The step completed or compensated.
    StepSettled(usize),
    Settled {
        is_committed: bool,
    },
}

/// What the stream says has happened.
#[derive(Default)]
struct History {
    /// The ids of the events that report each milestone, by the saga's id. A copy of an event has
    /// the same id, so two ids mean that the milestone was reached twice.
    events: BTreeMap<(String, Milestone), BTreeSet<Uuid>>,
}

impl History {
    /// Returns `None` if the stream cannot be read at the moment.
    async fn read(system: &System) -> Option<Self> {
        let operator = system.operator().await;
        let every_event: &[&str] = &[];
        let mut reader = operator.read(ReadFrom::Beginning, every_event).await.ok()?;

        let mut history = Self::default();
        let mut reminders = BTreeSet::new();
        while !reader.is_at_end() {
            for message in reader.next().await.ok()? {
                let event = message.event().unwrap();

                // An owner may repeat its verdict as a reminder. A step answers that by saying
                // again that it is settled, which is no second completion or compensation.
                if matches!(event.topic(), Topic::Verdict(_)) {
                    reminders.insert(event.id);
                }
                let answers_reminder = event.cause.is_some_and(|cause| reminders.contains(&cause));

                let (Some(signal), Some(saga)) = (event.signal().unwrap(), &event.saga) else {
                    continue;
                };
                let mut record = |milestone| {
                    let key = (saga.id.to_string(), milestone);
                    history.events.entry(key).or_default().insert(event.id.0);
                };
                match signal {
                    Signal::Succeeded { step, .. } | Signal::Rejected { step, .. } => {
                        record(Milestone::StepAnswered(step.into()));
                    }
                    Signal::Verdict { .. } => record(Milestone::Verdict),
                    Signal::Completed(step) | Signal::Compensated(step) if !answers_reminder => {
                        record(Milestone::StepSettled(step.into()));
                    }
                    _ => {}
                }
                if let Some(verdict) = signal.settled_verdict(&saga.plan) {
                    let is_committed = *verdict == RawVerdict::Commit;
                    record(Milestone::Settled { is_committed });
                }
            }
        }
        Some(history)
    }

    /// Whether the order's saga has begun, has a verdict, and has settled the way that it should.
    fn is_settled(&self, order: Order) -> bool {
        let has = |milestone| self.events.contains_key(&(order.id(), milestone));
        let is_committed = order.is_confirmed();

        has(Milestone::StepAnswered(0))
            && has(Milestone::Verdict)
            && has(Milestone::Settled { is_committed })
    }
}

/// A large load may take any time to settle, so this fails only once it stops making progress.
async fn wait_until_settled(system: &System, orders: &[Order]) -> History {
    let mut fewest_open = orders.len();
    let mut last_progress = Instant::now();
    loop {
        let history = History::read(system).await.unwrap_or_default();
        let mut open = orders.to_vec();
        open.retain(|order| !history.is_settled(*order));
        if open.is_empty() {
            return history;
        }

        if open.len() < fewest_open {
            fewest_open = open.len();
            last_progress = Instant::now();
        }
        assert!(
            last_progress.elapsed() < WAIT_TIMEOUT,
            "{} orders do not settle as they should, such as {}",
            open.len(),
            open[0].id()
        );

        // Reading a long stream slows the services down, so it is read less often.
        tokio::time::sleep(Duration::from_millis(500 + orders.len() as u64 / 20)).await;
    }
}

async fn check_orders(system: &System, orders: &[Order]) {
    let stored = entities(system, "orders", "order").await;
    assert_eq!(stored.len(), orders.len());

    for order in orders {
        let id = order.id();
        assert_eq!(stored[&id]["status"], order.final_status(), "{id}");
        assert_eq!(stored[&id]["reason"], json!(order.reason()), "{id}");
    }
}

async fn check_products(system: &System, confirmed: &[Order]) {
    let products = entities(system, "inventory", "product").await;

    for key in 0..KEYS {
        let orders = confirmed.iter().filter(|order| order.product() == key);
        let sold = orders.count() as u64 * QUANTITY;
        let expected = json!({
            "price_cents": PRICE_CENTS,
            "available": PLENTY - sold,
            "held": 0,
            "sold": sold,
        });
        assert_eq!(products[&format!("sku-{key}")], expected);
    }
}

async fn check_accounts(system: &System, confirmed: &[Order]) {
    let accounts = entities(system, "payments", "account").await;

    for key in 0..KEYS {
        let orders = confirmed.iter().filter(|order| order.customer() == key);
        let spent = orders.count() as u64 * QUANTITY * PRICE_CENTS;
        let expected = json!({
            "available_cents": PLENTY - spent,
            "held_cents": 0,
            "spent_cents": spent,
        });
        assert_eq!(accounts[&format!("customer-{key}")], expected);
    }
}

/// A service's entities of one type by key, read straight from its table.
async fn entities(system: &System, service: &str, entity: &str) -> BTreeMap<String, Value> {
    // A record's key is `e`, the entity's name, a zero byte and the entity's key. Its value is four
    // bytes of version and then JSON.
    const VERSION_BYTES: usize = 4;
    let prefix = format!("e{entity}\0").into_bytes();
    let end = format!("e{entity}\x01").into_bytes();

    let select = AssertSqlSafe("SELECT key, value FROM pavane_record WHERE key >= $1 AND key < $2");
    let rows: Vec<(Vec<u8>, Vec<u8>)> = match Pool::for_service(service, &system.config()).unwrap()
    {
        Pool::Sqlite(pool) => {
            let query = sqlx::query_as(select).bind(&prefix).bind(end);
            query.fetch_all(&pool).await.unwrap()
        }
        Pool::Postgres(pool) => {
            let query = sqlx::query_as(select).bind(&prefix).bind(end);
            query.fetch_all(&pool).await.unwrap()
        }
        _ => unreachable!(),
    };

    let mut entities = BTreeMap::new();
    for (key, value) in rows {
        let key = String::from_utf8(key[prefix.len()..].into()).unwrap();
        let value = serde_json::from_slice(&value[VERSION_BYTES..]).unwrap();
        entities.insert(key, value);
    }
    entities
}
