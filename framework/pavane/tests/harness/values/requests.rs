//! A repeat of a request is the same saga, and any other request under its id is a conflict.

use std::collections::{HashMap, HashSet};

use pavane::Error;
use serde_json::{Value, json};

use crate::fixtures::*;

#[derive(Event, Serialize, Deserialize)]
#[event("tour")]
pub struct Tour {
    route: Vec<u32>,
    guests: HashMap<String, HashSet<u32>>,
    budget: u128,
}

/// The same request, after a deploy has added fields to it.
#[derive(Event, Serialize, Deserialize)]
#[event("tour")]
pub struct WiderTour {
    route: Vec<u32>,
    guests: HashMap<String, HashSet<u32>>,
    budget: u128,
    note: Option<String>,
    #[serde(default = "one")]
    coaches: u32,
}

fn one() -> u32 {
    1
}

saga! { Before(kind = "tour") { Plan: Tour => Placed; } }
saga! { After(kind = "tour") { Plan: WiderTour => Placed; } }

struct OldAgency;

#[pavane::handlers]
impl OldAgency {
    #[step(Before::Plan, compensate = none)]
    fn plan(&self) -> Outcome<Placed> {
        Ok(Placed::default())
    }
}

struct NewAgency;

#[pavane::handlers]
impl NewAgency {
    #[step(After::Plan, compensate = none)]
    fn plan(&self) -> Outcome<Placed> {
        Ok(Placed::default())
    }
}

#[derive(Debug, PartialEq)]
enum Started {
    New,
    Repeat,
    Conflict,
}

/// Reads the request anew each time, so that its hash maps and sets have another order.
async fn start<S: Saga>(agency: &Service, id: &str, request: &Value) -> Started {
    match agency
        .start::<S>(id, &serde_json::from_value(request.clone()).unwrap())
        .await
    {
        Ok(saga) if saga.is_new() => Started::New,
        Ok(_) => Started::Repeat,
        Err(Error::Conflict(_)) => Started::Conflict,
        Err(error) => panic!("{error}"),
    }
}

fn tour(seats: u32) -> Value {
    let seats: Vec<_> = (0..seats).collect();
    json!({ "route": [1, 2], "guests": { "ann": seats, "bob": seats, "cy": [] }, "budget": 5 })
}

fn with_field(mut request: Value, field: &str, value: Value) -> Value {
    request[field] = value;
    request
}

#[tokio::test]
async fn the_order_of_a_hash_set_does_not_count_and_that_of_a_list_does() {
    let test = Harness::new();
    let agency = test
        .service("agency", |service| service.handle(OldAgency))
        .await;
    assert_eq!(start::<Before>(&agency, "t", &tour(30)).await, Started::New);
    assert_eq!(
        start::<Before>(&agency, "t", &tour(30)).await,
        Started::Repeat
    );
    assert_eq!(
        start::<Before>(&agency, "t", &tour(29)).await,
        Started::Conflict
    );
    assert_eq!(
        start::<Before>(&agency, "t", &with_field(tour(30), "route", json!([2, 1]))).await,
        Started::Conflict
    );
}

#[tokio::test]
async fn a_repeat_is_recognised_after_a_deploy_has_added_fields_with_defaults() {
    let test = Harness::new();
    for (id, seats) in [("without sets", 1), ("with sets", 30)] {
        let agency = test
            .service("agency", |service| service.handle(OldAgency))
            .await;
        assert_eq!(
            start::<Before>(&agency, id, &tour(seats)).await,
            Started::New
        );
        let agency = test
            .service("agency", |service| service.handle(NewAgency))
            .await;
        assert_eq!(
            start::<After>(&agency, id, &tour(seats)).await,
            Started::Repeat,
            "{id}"
        );
        for (field, value) in [
            ("note", json!("")),
            ("coaches", json!(0)),
            ("budget", json!(0)),
        ] {
            let other = with_field(tour(seats), field, value);
            assert_eq!(
                start::<After>(&agency, id, &other).await,
                Started::Conflict,
                "{id}: {field}"
            );
        }
    }
}

#[tokio::test]
async fn a_request_may_hold_a_number_past_64_bits() -> Result<()> {
    let test = Harness::new();
    let agency = test
        .service("agency", |service| service.handle(OldAgency))
        .await;
    let tour = |budget| Tour {
        route: Vec::new(),
        guests: HashMap::new(),
        budget,
    };
    assert!(
        agency
            .start::<Before>("t", &tour(u128::MAX))
            .await?
            .is_new()
    );
    assert!(
        !agency
            .start::<Before>("t", &tour(u128::MAX))
            .await?
            .is_new()
    );

    let started = agency.start::<Before>("t", &tour(u128::MAX - 1)).await;
    assert!(matches!(started, Err(Error::Conflict(_))));
    Ok(())
}
