//! The agency's two sagas and their events. This file is all that the services share.
//!
//! `Hotel`, `Car` and `Flight` have the same trigger, so they run in parallel. `Charge` waits for
//! all three. `Flight` is a child saga: the airline runs steps of its own, which commit or abort
//! together with the trip.

use pavane::prelude::*;

/// The price of one room, car or seat.
const UNIT_PRICE_CENTS: u64 = 10_000;

// Each line reads `Step: trigger => success | rejection`.
saga! {
    /// Books the three parts side by side, and charges once all are booked.
    pub Trip(deadline = "30s") {
        Request: BookTrip      => TripRequested;
        Hotel:   TripRequested => RoomsBooked | NoRooms;
        Car:     TripRequested => CarsBooked  | NoCars;
        Flight:  TripRequested => FlightBooked, child = Flight;
        Charge:  TripRequested after Hotel, Car, Flight => Charged | CardDeclined;
    }
}

saga! {
    /// The airline's own saga. The trip learns only whether it succeeds or rejects.
    pub Flight {
        Hold:   HoldSeats => SeatsHeld | NoSeats;
        Ticket: SeatsHeld => TicketsIssued;
    }
}

/// A test card, which picks how the sandbox provider behaves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", try_from = "String")]
pub enum Card {
    /// The provider charges, and answers at once.
    Ok,
    /// The provider charges nothing, and answers at once.
    Declined,
    /// The provider charges, and answers later through a webhook.
    Webhook,
    /// The provider charges, and its first answer is lost.
    LostReply,
    /// The provider charges and never answers, but honours a refund.
    Silent,
}

impl TryFrom<String> for Card {
    type Error = &'static str;

    fn try_from(card: String) -> Result<Self, Self::Error> {
        match card.trim().to_lowercase().replace('_', "-").as_str() {
            "ok" => Ok(Self::Ok),
            "declined" => Ok(Self::Declined),
            "webhook" => Ok(Self::Webhook),
            "lost-reply" => Ok(Self::LostReply),
            "silent" => Ok(Self::Silent),
            _ => Err("the card must be ok, declined, webhook, lost-reply or silent"),
        }
    }
}

/// The request that starts a trip. Only `trips` sees it, since a request is not published.
#[derive(Clone, Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("trips.wanted")]
pub struct BookTrip {
    pub rooms: u64,
    pub cars: u64,
    pub seats: u64,
    pub card: Card,
}

impl BookTrip {
    /// The trip's price, or `None` if that does not fit in a `u64`.
    pub fn price_cents(&self) -> Option<u64> {
        let units = self.rooms.checked_add(self.cars)?.checked_add(self.seats)?;
        units.checked_mul(UNIT_PRICE_CENTS)
    }
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("trips.requested")]
pub struct TripRequested {
    pub rooms: u64,
    pub cars: u64,
    pub seats: u64,
    pub cents: u64,
    /// The tracker, exports and error messages mask a secret field.
    #[event(secret)]
    pub card: Card,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("hotel.booked")]
pub struct RoomsBooked {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("hotel.full")]
pub struct NoRooms {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("car.booked")]
pub struct CarsBooked {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("car.none")]
pub struct NoCars {
    pub count: u64,
}

/// The request that starts the child saga.
#[derive(Debug, Event, Serialize, Deserialize)]
#[event("flight.wanted")]
pub struct HoldSeats {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("flight.held")]
pub struct SeatsHeld {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("flight.full")]
pub struct NoSeats {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("flight.ticketed")]
pub struct TicketsIssued {
    pub count: u64,
}

/// What the trip's `Flight` step answers once every step of the child saga has succeeded.
#[derive(Debug, Event, Serialize, Deserialize)]
#[event("flight.booked")]
pub struct FlightBooked {
    pub count: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("billing.charged")]
pub struct Charged {
    pub cents: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("billing.declined")]
pub struct CardDeclined {}
