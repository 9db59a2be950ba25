//! The `hotel`, `car` and `flight` services each book their part of a trip.
//!
//! Their steps run in parallel. If one of them rejects, Pavane has the others compensate, even if
//! they succeed only afterwards. This file also shows a step that is skipped, and a step that is a
//! child saga.

use pavane::prelude::*;

use super::capacity::{CAPACITY_KEY, Capacity};
use super::flow::*;

pub struct Hotel;

#[pavane::handlers]
impl Hotel {
    #[step(Trip::Hotel, compensate = unbook)]
    fn book(
        &self,
        trip: &TripRequested,
        #[key(CAPACITY_KEY)] rooms: &mut One<Capacity>,
    ) -> Outcome<RoomsBooked, NoRooms> {
        let count = trip.rooms;
        if count == 0 {
            // A skipped step counts as a success, and is never compensated.
            return skip(RoomsBooked { count });
        }
        if !rooms.or_default().try_book(count) {
            return reject(NoRooms { count });
        }
        Ok(RoomsBooked { count })
    }

    fn unbook(
        &self,
        booked: &RoomsBooked,
        #[key(CAPACITY_KEY)] rooms: &mut One<Capacity>,
    ) -> Result<()> {
        rooms.or_default().unbook(booked.count)
    }
}

pub struct CarHire;

#[pavane::handlers]
impl CarHire {
    #[step(Trip::Car, compensate = unbook)]
    fn book(
        &self,
        trip: &TripRequested,
        #[key(CAPACITY_KEY)] cars: &mut One<Capacity>,
    ) -> Outcome<CarsBooked, NoCars> {
        let count = trip.cars;
        if count == 0 {
            return skip(CarsBooked { count });
        }
        if !cars.or_default().try_book(count) {
            return reject(NoCars { count });
        }
        Ok(CarsBooked { count })
    }

    fn unbook(
        &self,
        booked: &CarsBooked,
        #[key(CAPACITY_KEY)] cars: &mut One<Capacity>,
    ) -> Result<()> {
        cars.or_default().unbook(booked.count)
    }
}

pub struct Airline;

#[pavane::handlers]
impl Airline {
    /// Starts the child saga `Flight` with the request that it returns. The child takes its verdict
    /// from the trip, so this step needs no compensation: if the trip is aborted, the child's own
    /// steps compensate.
    #[step(Trip::Flight, then = report_booking)]
    fn start_flight(&self, trip: &TripRequested) -> Child<Flight, FlightBooked> {
        let count = trip.seats;
        if count == 0 {
            return skip(FlightBooked { count });
        }
        Ok(HoldSeats { count })
    }

    /// Runs once every step of the child has succeeded, and makes the event of the trip's step.
    fn report_booking(&self, tickets: &TicketsIssued) -> Result<FlightBooked> {
        Ok(FlightBooked {
            count: tickets.count,
        })
    }

    #[step(Flight::Hold, compensate = release)]
    fn hold(
        &self,
        request: &HoldSeats,
        #[key(CAPACITY_KEY)] seats: &mut One<Capacity>,
    ) -> Outcome<SeatsHeld, NoSeats> {
        let count = request.count;
        if !seats.or_default().try_book(count) {
            return reject(NoSeats { count });
        }
        Ok(SeatsHeld { count })
    }

    fn release(
        &self,
        held: &SeatsHeld,
        #[key(CAPACITY_KEY)] seats: &mut One<Capacity>,
    ) -> Result<()> {
        seats.or_default().unbook(held.count)
    }

    /// This step changes nothing, and says so with `compensate = none`.
    #[step(Flight::Ticket, compensate = none)]
    fn ticket(&self, held: &SeatsHeld) -> Outcome<TicketsIssued> {
        Ok(TicketsIssued { count: held.count })
    }
}
