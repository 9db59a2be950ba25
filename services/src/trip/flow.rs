//! The agency's events, and the flows that they make.

use pavane::prelude::*;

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
    /// The airline's own flow. The trip knows only that it succeeds or rejects.
    pub Flight {
        Hold:   HoldSeats => SeatsHeld | NoSeats;
        Ticket: SeatsHeld => TicketsIssued;
    }
}

/// Picks the sandbox provider's behaviour.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", try_from = "String")]
pub enum Card {
    Ok,
    Declined,
    /// It answers later.
    Webhook,
    /// It charges, and its first answer is lost.
    LostReply,
    /// It charges and never answers, but honours a refund.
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

#[derive(Clone, Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("trips.wanted")]
pub struct BookTrip {
    pub rooms: u64,
    pub cars: u64,
    pub seats: u64,
    pub card: Card,
}

impl BookTrip {
    /// 10,000 cents for each room, car and seat, if that is an amount.
    pub fn cents(&self) -> Option<u64> {
        self.rooms
            .checked_add(self.cars)?
            .checked_add(self.seats)?
            .checked_mul(10_000)
    }
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("trips.requested")]
pub struct TripRequested {
    pub rooms: u64,
    pub cars: u64,
    pub seats: u64,
    pub cents: u64,
    #[event(secret)]
    pub card: Card,
}

macro_rules! counts {
    ($($name:ident = $wire:literal,)*) => {$(
        #[derive(Debug, Event, Serialize, Deserialize)]
        #[event($wire)]
        pub struct $name {
            pub count: u64,
        }
    )*};
}

counts! {
    RoomsBooked = "hotel.booked",
    NoRooms = "hotel.full",
    CarsBooked = "car.booked",
    NoCars = "car.none",
    HoldSeats = "flight.wanted",
    SeatsHeld = "flight.held",
    NoSeats = "flight.full",
    TicketsIssued = "flight.ticketed",
    FlightBooked = "flight.booked",
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("billing.charged")]
pub struct Charged {
    pub cents: u64,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("billing.declined")]
pub struct CardDeclined {}
