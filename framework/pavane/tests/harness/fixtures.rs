//! What most of these tests run: a checkout of three steps, each in a service of its own.
//!
//! The text of an [`Order`] is a script that tells the handlers how to behave, such as `"no stock"`
//! or `"wait"`. A text that no handler knows makes every step succeed. The handlers write down
//! their calls in [`Notes`].

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use pavane::prelude::*;

pub use pavane::testing::*;

/// Declares events that each hold one text.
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

/// The [`Count`] under a key, or 0 if there is none.
pub async fn count(service: &Service, key: &str) -> i64 {
    let count = service.get::<Count>(key).await.unwrap();
    count.map_or(0, |count| count.value.0)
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

/// Starts a service whose handlers write to `notes`, or replaces the build of one that runs.
pub async fn start_with_notes<H: pavane::Handlers>(
    test: &Harness,
    name: &str,
    handlers: fn(Notes) -> H,
    notes: &Notes,
) -> Service {
    let notes = notes.clone();
    test.service(name, move |service| service.handle(handlers(notes.clone())))
        .await
}

/// The services of [`Checkout`] in a harness.
pub struct Shop {
    pub test: Harness,
    pub notes: Notes,
    pub orders: Service,
    pub inventory: Service,
}

impl Shop {
    /// Starts all three services.
    pub async fn open() -> Self {
        let shop = Self::without_payments().await;
        shop.start_payments().await;
        shop
    }

    /// Like [`Self::open`], and also returns the service `payments`.
    pub async fn open_with_payments() -> (Self, Service) {
        let shop = Self::without_payments().await;
        let payments = shop.start_payments().await;
        (shop, payments)
    }

    /// Leaves out `payments`, so that a test can start it late or stub its step.
    pub async fn without_payments() -> Self {
        let test = Harness::new();
        let notes = Notes::default();
        let orders = start_with_notes(&test, "orders", Orders, &notes).await;
        let inventory = start_with_notes(&test, "inventory", Inventory, &notes).await;
        Self {
            test,
            notes,
            orders,
            inventory,
        }
    }

    pub async fn start_payments(&self) -> Service {
        start_with_notes(&self.test, "payments", Payments, &self.notes).await
    }

    /// The names of the methods that have written a note, in order. A note begins with that name.
    pub fn calls(&self) -> Vec<String> {
        let first_word = |note: &String| note.split(' ').next().unwrap().to_owned();
        self.notes.all().iter().map(first_word).collect()
    }

    /// The token of the saga with this id.
    pub async fn token(&self, id: &str) -> pavane::Token {
        let saga = self.orders.saga::<Checkout>(id).await.unwrap();
        saga.unwrap().token()
    }

    /// Runs a checkout until it is settled. The script is also the saga's id.
    pub async fn run(&self, script: &str) -> Verdict<Checkout> {
        self.test.run::<Checkout>(script, &order(script)).await
    }
}

/// The first event of this name that was published.
pub fn first_event(test: &Harness, name: &str) -> Envelope {
    let mut history = test.history().into_iter();
    history.find(|event| event.payload.name == name).unwrap()
}

/// The bodies of Pavane's own events whose names end with this word.
pub fn notices(test: &Harness, word: &str) -> Vec<serde_json::Value> {
    let suffix = format!(".{word}");
    let mut bodies = Vec::new();
    for event in test.history() {
        if event.topic().is_internal() && event.payload.name.ends_with(&suffix) {
            bodies.push(event.payload.body.parse().unwrap());
        }
    }
    bodies
}
