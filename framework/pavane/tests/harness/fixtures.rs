//! A saga of three steps whose handlers note what they do, and do as a script says.

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use pavane::prelude::*;
pub use pavane::testing::*;

#[macro_export]
macro_rules! events {
    ($($name:ident = $wire:literal),* $(,)?) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Event, Serialize, Deserialize)]
        #[event($wire)]
        pub struct $name(pub String);
    )*};
}

events!(
    Order = "order",
    Placed = "placed",
    Reserved = "reserved",
    NoStock = "no_stock",
    Paid = "paid",
    Declined = "declined",
    Ping = "ping"
);

saga! {
    pub Checkout(deadline = "30s") {
        Place:   Order    => Placed;
        Reserve: Placed   => Reserved | NoStock;
        Charge:  Reserved => Paid     | Declined;
    }
}

pub const MINUTE: Duration = Duration::from_secs(60);
pub const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("count")]
pub struct Count(pub i64);

pub async fn count(service: &Service, key: &str) -> i64 {
    service
        .get::<Count>(key)
        .await
        .unwrap()
        .map_or(0, |count| count.value.0)
}

/// What handlers have done, in order.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<Vec<String>>>);

impl Notes {
    pub fn add(&self, note: impl ToString) {
        self.0.lock().unwrap().push(note.to_string());
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

pub fn order(script: &str) -> Order {
    Order(script.into())
}

pub struct Orders(pub Notes);

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, complete = confirm, compensate = cancel)]
    fn place(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn confirm(&self) {
        self.0.add("confirm");
    }

    fn cancel(&self) {
        self.0.add("cancel");
    }
}

pub struct Inventory(pub Notes);

#[pavane::handlers]
impl Inventory {
    #[step(Checkout::Reserve, complete = sell, compensate = release)]
    fn reserve(
        &self,
        placed: &Placed,
        #[key("held")] held: &mut One<Count>,
        cx: &mut Context,
    ) -> Outcome<Reserved, NoStock> {
        held.or_default().0 += 1;
        cx.emit(&Ping("from reserve".into()));
        match placed.0.as_str() {
            "no stock" => return reject(NoStock("none left".into())),
            "skip" => return skip(Reserved("skip".into())),
            "panic" if cx.attempt() < 3 => panic!("out of order"),
            "fatal" => return fatal("é\n".repeat(1 << 20)),
            "too large" => cx.emit(&Ping("x".repeat(1 << 20))),
            "abort" => cx.abort("it looks like fraud"),
            _ => {}
        }
        Ok(Reserved(placed.0.clone()))
    }

    fn sell(&self) {
        self.0.add("sell");
    }

    fn release(&self, #[key("held")] held: &mut One<Count>) {
        self.0.add("release");
        held.or_default().0 -= 1;
    }
}

pub struct Payments(pub Notes);

#[pavane::handlers]
impl Payments {
    #[step(Checkout::Charge, compensate = refund, timeout = "5s")]
    async fn charge(&self, reserved: &Reserved, call: &Call) -> Deferred<Paid, Declined> {
        self.0.add(format!("charge {}", call.idempotency_key()));
        match reserved.0.as_str() {
            "declined" => reject(Declined("no funds".into())),
            "lost, then declined" if call.attempt() == 1 => Err("connection reset")?,
            "lost, then declined" => reject(Declined("no funds".into())),
            "wait" | "abort" => wait(),
            "silent" => std::future::pending().await,
            "slow wait" => {
                tokio::time::sleep(Duration::from_secs(2)).await;
                wait()
            }
            _ => Ok(Paid("receipt".into())),
        }
    }

    async fn refund(&self, paid: Option<&Paid>, call: &Call) {
        assert_ne!(call.idempotency_key(), call.forward_key());
        self.0
            .add(format!("refund {} {}", call.forward_key(), paid.is_some()));
    }
}

pub struct Shop {
    pub test: Harness,
    pub notes: Notes,
    pub orders: Service,
    pub inventory: Service,
}

impl Shop {
    /// Without payments, which a test may add late or stub.
    pub async fn half_open() -> Self {
        let (test, notes) = (Harness::new(), Notes::default());
        let [first, second] = [(); 2].map(|()| notes.clone());
        let orders = test
            .service("orders", move |service| {
                service.handle(Orders(first.clone()))
            })
            .await;
        let inventory = test
            .service("inventory", move |service| {
                service.handle(Inventory(second.clone()))
            })
            .await;
        Self {
            test,
            notes,
            orders,
            inventory,
        }
    }

    pub async fn open() -> (Self, Service) {
        let shop = Self::half_open().await;
        let payments = shop.payments().await;
        (shop, payments)
    }

    pub async fn payments(&self) -> Service {
        let notes = self.notes.clone();
        self.test
            .service("payments", move |service| {
                service.handle(Payments(notes.clone()))
            })
            .await
    }

    /// The first word of each note.
    pub fn deeds(&self) -> Vec<String> {
        self.notes
            .all()
            .iter()
            .map(|note| note.split(' ').next().unwrap().into())
            .collect()
    }

    pub async fn token(&self, id: &str) -> pavane::Token {
        self.orders
            .saga::<Checkout>(id)
            .await
            .unwrap()
            .unwrap()
            .token()
    }

    pub async fn run(&self, script: &str) -> Verdict<Checkout> {
        self.test.run::<Checkout>(script, &order(script)).await
    }
}

/// The bodies of Pavane's own events whose names end with this word.
pub fn notices(test: &Harness, word: &str) -> Vec<serde_json::Value> {
    let own = test.history().into_iter().filter(|event| {
        event.topic().is_internal() && event.payload.name.ends_with(&format!(".{word}"))
    });
    own.map(|event| event.payload.body.parse::<serde_json::Value>().unwrap())
        .collect()
}
