//! All that the services share: the saga's plan, and its events.

use pavane::prelude::*;

// Each line is a step. It reads `Name: Trigger => Success | Rejection`.
saga! {
    pub Booking(deadline = "30s") {
        Hold: BookSeat => SeatHeld | SeatTaken;
        Pay:  SeatHeld => Paid     | TooPoor;
    }
}

/// The request that starts a booking.
#[derive(Event, Serialize, Deserialize)]
#[event("seats.requested")]
pub struct BookSeat {
    pub seat: String,
    pub customer: String,
    pub cents: u64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("seats.held")]
pub struct SeatHeld {
    pub customer: String,
    pub cents: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("seats.taken")]
pub struct SeatTaken {}

#[derive(Event, Serialize, Deserialize)]
#[event("wallet.paid")]
pub struct Paid {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("wallet.refused")]
pub struct TooPoor {}
