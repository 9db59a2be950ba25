//! Replays `docs/wire-vectors.json` against a real owner, so that the vectors and the code cannot
//! drift apart. `docs/wire.md` describes the file.

use std::collections::BTreeMap;
use std::time::Duration;

use pavane::prelude::*;
use pavane::protocol::{Envelope, Json, SagaRef, Timestamp, Topic};
use pavane::testing::Harness;
use serde_json::Value;

const VECTORS: &str = include_str!("../../../docs/wire-vectors.json");
const OWNER: &str = "orders";
const SUBJECT_PREFIX: &str = "pavane.event.";
/// Each owner chooses its own values for these headers, so the vectors' outputs leave them out.
const OWNERS_CHOICE: [&str; 4] = ["ce-id", "ce-time", "ce-causationid", "traceparent"];

macro_rules! events {
    ($($name:ident = $wire:literal,)*) => {$(
        #[derive(Clone, Debug, Event, Serialize, Deserialize)]
        #[event($wire)]
        struct $name {}
    )*};
}

events!(
    Request = "request",
    Placed = "order.placed",
    Reserved = "stock.reserved",
    Charged = "card.charged",
    Declined = "card.declined",
    Debited = "account.debited",
    Wired = "money.wired",
    Notified = "payee.notified",
    Opened = "trip.opened",
    FlightBooked = "flight.booked",
    HotelBooked = "hotel.booked",
);

saga! {
    Checkout(deadline = "30s") {
        Place:   Request  => Placed;
        Reserve: Placed   => Reserved;
        Charge:  Reserved => Charged | Declined;
    }
}

saga! {
    Payout(deadline = "30s") {
        Debit:  Request => Debited;
        Wire:   Debited => Wired, pivot;
        Notify: Wired   => Notified;
    }
}

saga! {
    Trip {
        Open:   Request => Opened;
        Flight: Opened  => FlightBooked;
        Hotel:  Opened  => HotelBooked, deadline = "5s";
    }
}

/// The first step of each saga. The vectors play every other step.
struct Orders;

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, compensate = none)]
    fn place(&self) -> Outcome<Placed> {
        Ok(Placed {})
    }

    #[step(Payout::Debit, compensate = none)]
    fn debit(&self) -> Outcome<Debited> {
        Ok(Debited {})
    }

    #[step(Trip::Open, compensate = none)]
    fn open(&self) -> Outcome<Opened> {
        Ok(Opened {})
    }
}

#[derive(Deserialize)]
struct Vector {
    name: String,
    saga: VectorSaga,
    exchanges: Vec<Exchange>,
}

#[derive(Deserialize)]
struct VectorSaga {
    kind: String,
    id: String,
    run: String,
    plan: String,
    started: i64,
    deadline: Option<i64>,
}

#[derive(Deserialize)]
struct Exchange {
    #[serde(rename = "in")]
    input: Input,
    out: Vec<Message>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Input {
    Start {},
    Message(Message),
    WaitSeconds(u64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Message {
    subject: String,
    headers: BTreeMap<String, String>,
    body: Value,
}

impl Message {
    fn of(event: &Envelope) -> Self {
        let mut headers = BTreeMap::new();
        event.write_headers(|name, value| {
            if !OWNERS_CHOICE.contains(&name) {
                headers.insert(name.to_owned(), value);
            }
        });
        Self {
            subject: format!("{SUBJECT_PREFIX}{}", event.payload.name),
            headers,
            body: event.payload.body.parse().unwrap(),
        }
    }

    fn to_event(&self, stored_at: Timestamp) -> Envelope {
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let body = Json::of(&self.body).unwrap();
        let event = Envelope::read(headers, body.0, stored_at).unwrap();
        assert_eq!(
            self.subject,
            format!("{SUBJECT_PREFIX}{}", event.payload.name)
        );
        event
    }

    /// The same message, with the real saga's run and deadline in place of the vector's.
    fn for_saga(&self, vector: &VectorSaga, real: &SagaRef) -> Self {
        let mut text = serde_json::to_string(self).unwrap();
        text = text.replace(&vector.run, &real.run.to_string());
        if let Some(deadline) = vector.deadline {
            let real_deadline = real.deadline.unwrap().micros();
            text = text.replace(&deadline.to_string(), &real_deadline.to_string());
        }
        serde_json::from_str(&text).unwrap()
    }
}

/// All that the owner has published, apart from its notices for operators.
fn published(test: &Harness) -> Vec<Envelope> {
    test.history()
        .into_iter()
        .filter(|event| event.source == OWNER && !matches!(event.topic(), Topic::Notice(_)))
        .collect()
}

/// Starts the vector's saga, checks its plan and deadline, and returns its first event.
async fn start(test: &Harness, saga: &VectorSaga) -> Envelope {
    match saga.kind.as_str() {
        "checkout" => test.start::<Checkout>(&saga.id, &Request {}).await,
        "payout" => test.start::<Payout>(&saga.id, &Request {}).await,
        "trip" => test.start::<Trip>(&saga.id, &Request {}).await,
        other => panic!("the owner has no saga of the kind {other}"),
    }
    let first = published(test).remove(0);

    let real = first.saga.as_ref().unwrap();
    let real_limit = real.deadline.map(|at| at.micros() - first.time.micros());
    assert_eq!(real_limit, saga.deadline.map(|at| at - saga.started));
    assert_eq!(real.plan.as_str(), saga.plan);
    first
}

async fn replay(vector: Vector) {
    let test = Harness::new();
    test.service(OWNER, |service| service.handle(Orders)).await;
    let first = start(&test, &vector.saga).await;
    let real = first.saga.unwrap();

    let mut now = first.time;
    let mut checked = 0;
    for (number, exchange) in vector.exchanges.iter().enumerate() {
        match &exchange.input {
            Input::Start {} => assert_eq!(number, 0, "a vector has one start, which comes first"),
            Input::Message(message) => {
                let event = message.for_saga(&vector.saga, &real).to_event(now);
                test.deliver(&event).await;
            }
            Input::WaitSeconds(seconds) => {
                let wait = Duration::from_secs(*seconds);
                test.advance(wait).await;
                now = now + wait;
            }
        }

        let events = published(&test);
        let actual: Vec<Message> = events[checked..].iter().map(Message::of).collect();
        let expected: Vec<Message> = exchange
            .out
            .iter()
            .map(|message| message.for_saga(&vector.saga, &real))
            .collect();
        assert_eq!(actual, expected, "{}, exchange {number}", vector.name);
        checked = events.len();
    }
}

#[test]
fn the_owner_answers_as_each_vector_says() {
    let vectors: Vec<Vector> = serde_json::from_str(VECTORS).unwrap();
    assert!(!vectors.is_empty());

    for vector in vectors {
        // A harness pauses the clock of its runtime, so each one needs a runtime of its own.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(replay(vector));
    }
}
