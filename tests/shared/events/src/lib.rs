//! Uses every part of `pavane-events` in a crate that cannot name `pavane`.

use pavane_events::{Entity, Event, UpcastError, Value, saga};
use serde::{Deserialize, Serialize};

#[derive(Event, Serialize, Deserialize)]
#[event("tickets.requested")]
pub struct BuyTicket {
    pub seat: String,
}

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("tickets.held", version = 2, upcast = rename_place)]
pub struct SeatHeld {
    pub seat: String,
    #[event(secret)]
    pub code: String,
}

fn rename_place(_from: u32, body: &mut Value) -> Result<(), UpcastError> {
    let place = body.get_mut("place").ok_or("the body has no place")?.take();
    body["seat"] = place;
    Ok(())
}

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("tickets.taken")]
pub struct SeatTaken {
    pub seat: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("trips.requested")]
pub struct BookTrip;

#[derive(Event, Serialize, Deserialize)]
#[event("trips.booked")]
pub struct TripBooked;

#[derive(Entity, Serialize, Deserialize)]
#[entity("seat")]
pub struct Seat;

saga! {
    pub Ticket(deadline = "30s") {
        Hold: BuyTicket => SeatHeld | SeatTaken;
    }
}

saga! {
    pub Trip {
        Book: BookTrip => TripBooked, child = Ticket;
    }
}
