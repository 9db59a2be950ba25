//! The options of handlers at their limits, and handlers that are defined at run time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pavane::dynamic::{
    Answer, HandlerDefinition, Method, Registry, SagaClient, Serves, StepResult,
};
use pavane::prelude::*;
use pavane::protocol::{Json, RawVerdict};
use pavane::testing::Harness;
use pavane::{Error, ErrorKind, Failure, Finish, Handlers};

#[derive(Event, Serialize, Deserialize)]
#[event("parcels.asked")]
pub struct Asked;

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("parcels.shipped")]
pub struct Shipped {
    attempts: u32,
}

saga! {
    Parcel {
        Ship: Asked => Shipped;
    }
}

/// Fails more often than the default policy allows.
struct Stubborn(AtomicU32);

#[pavane::handlers]
impl Stubborn {
    #[step(Parcel::Ship, compensate = none, attempts = u32::MAX, concurrency = u32::MAX, max_backoff = "1s")]
    async fn ship(&self) -> Outcome<Shipped> {
        let attempts = self.0.fetch_add(1, Ordering::Relaxed) + 1;
        if attempts < 40 {
            return Err(Failure::retry("the carrier is down").into());
        }
        Ok(Shipped { attempts })
    }
}

#[tokio::test]
async fn attempts_may_be_any_constant() {
    let harness = Harness::new();
    harness
        .service("depot", |service| {
            service.handle(Stubborn(AtomicU32::new(0)))
        })
        .await;

    assert!(harness.run::<Parcel>("p-1", &Asked).await.is_committed());
    assert_eq!(harness.events::<Shipped>(), [Shipped { attempts: 40 }]);
}

/// Serves `Parcel::Ship` by waiting, with a handler that is made at run time.
struct Waiting;

impl Handlers for Waiting {
    fn register(self: Arc<Self>, registry: &mut Registry) {
        let forward = Method::plain(Vec::new(), |_cx, _events| Ok(Answer::Waits));
        registry.add(HandlerDefinition::new(
            Serves::step(Parcel::Ship, true),
            forward,
        ));
    }
}

fn shipped(body: &'static str) -> StepResult {
    StepResult::Succeeded(Json(body.into()))
}

#[tokio::test]
async fn a_client_starts_and_finishes_a_saga_by_its_definition() -> Result<()> {
    let harness = Harness::new();
    let depot = harness
        .service("depot", |service| service.handle(Waiting))
        .await;
    let client = SagaClient::new(&depot, Parcel::definition());

    let started = client
        .start("p-1", Json("null".into()), Duration::ZERO)
        .await?;
    assert!(started.is_new);
    assert_eq!(started.status.verdict, None);

    let finish = client.finish(0, started.status.run, shipped(r#"{"attempts":1}"#));
    assert_eq!(finish.await?, Finish::Accepted);
    let status = client.status("p-1", Duration::from_secs(5)).await?;
    assert_eq!(status.verdict, Some(RawVerdict::Commit));
    assert_eq!(harness.events::<Shipped>(), [Shipped { attempts: 1 }]);
    Ok(())
}

#[tokio::test]
async fn a_client_refuses_what_the_definition_does_not_have() -> Result<()> {
    let harness = Harness::new();
    let depot = harness
        .service("depot", |service| service.handle(Waiting))
        .await;
    let client = SagaClient::new(&depot, Parcel::definition());
    let started = client
        .start("p-1", Json("null".into()), Duration::ZERO)
        .await?;
    let run = started.status.run;

    let no_step = client.finish(7, run, shipped("{}")).await;
    assert_eq!(
        no_step,
        Err(Error::Invalid("`parcel` has no step at the index 7".into()))
    );
    let wrong_body = client.finish(0, run, shipped("{}")).await;
    assert_eq!(wrong_body.unwrap_err().kind(), ErrorKind::Invalid);

    let event = Parcel::definition().request().payload(Json("null".into()));
    let no_guest = client.join("stranger", "p-1", Some(run), event).await;
    assert_eq!(no_guest.unwrap_err().kind(), ErrorKind::WrongService);
    Ok(())
}
