//! Types from a crate that has only `pavane-events` work in one that has only `pavane`.

use pavane::dynamic::EventDefinition;
use pavane::prelude::*;
use pavane::protocol::Json;
use pavane::testing::Harness;
use pavane::{Failure, Payload};
use pavane_shared_events::{BuyTicket, Seat, SeatHeld, SeatTaken, Ticket, TicketRejection};

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("office.noted")]
pub struct Noted {
    seat: String,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("notes")]
struct Notes(u32);

// A saga that is declared here, from an event of each crate.
saga! {
    Audit {
        Note: BuyTicket => Noted;
    }
}

struct BoxOffice;

#[pavane::handlers]
impl BoxOffice {
    #[step(Ticket::Hold, compensate = release)]
    fn hold(
        &self,
        request: &BuyTicket,
        #[key(&request.seat)] held: &mut One<Seat>,
    ) -> Outcome<SeatHeld, SeatTaken> {
        let seat = request.seat.clone();
        if held.is_some() {
            return reject(SeatTaken { seat });
        }
        held.set(Seat);
        let code = "4711".into();
        Ok(SeatHeld { seat, code })
    }

    fn release(&self, request: &BuyTicket, #[key(&request.seat)] held: &mut One<Seat>) {
        held.delete();
    }

    #[step(Audit::Note, compensate = keep)]
    fn note(&self, request: &BuyTicket, #[key] notes: &mut One<Notes>) -> Outcome<Noted> {
        notes.or_default().0 += 1;
        let seat = request.seat.clone();
        Ok(Noted { seat })
    }
}

async fn box_office() -> Harness {
    let harness = Harness::new();
    harness
        .service("office", |service| service.handle(BoxOffice))
        .await;
    harness
}

fn request() -> BuyTicket {
    BuyTicket { seat: "12A".into() }
}

#[tokio::test]
async fn a_shared_saga_commits_and_rejects_in_a_service() {
    let harness = box_office().await;

    assert!(
        harness
            .run::<Ticket>("first", &request())
            .await
            .is_committed()
    );
    let second = harness.run::<Ticket>("second", &request()).await;

    let Verdict::Aborted(Abort::Rejected(TicketRejection::SeatTaken(taken))) = second else {
        panic!("the second ticket was {second:?}");
    };
    assert_eq!(taken.seat, "12A");
}

#[tokio::test]
async fn a_shared_event_keeps_its_secret_mark() {
    let harness = box_office().await;
    harness.run::<Ticket>("first", &request()).await;

    let history = harness.history();
    let held = history
        .iter()
        .find(|event| event.payload.name == SeatHeld::NAME);
    assert!(held.unwrap().payload.is_secret("code"));
}

#[tokio::test]
async fn a_local_saga_takes_a_shared_event() {
    let harness = box_office().await;

    assert!(
        harness
            .run::<Audit>("audit", &request())
            .await
            .is_committed()
    );
    assert_eq!(harness.events::<Noted>(), [Noted { seat: "12A".into() }]);
}

#[test]
fn a_shared_upcast_runs_and_its_error_reaches_the_service() {
    let check_first_version = |body: &'static str| {
        let event = Payload::new(SeatHeld::NAME, Json(body.into()));
        let result = EventDefinition::of::<SeatHeld>().check(&event);
        result.map_err(|error| Failure::from(error).to_string())
    };

    assert_eq!(
        check_first_version(r#"{"place": "12A", "code": "1"}"#),
        Ok(())
    );
    assert_eq!(
        check_first_version("{}"),
        Err("the body has no place".into())
    );
}
