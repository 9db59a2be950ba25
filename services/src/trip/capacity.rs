//! The hotel, the car hire and the airline, each with one count of what it has left.

use axum::extract::State;
use axum::routing::put;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::Body;
use serde_json::{Value, json};

use super::flow::*;
use crate::amounts::{fit_together, transfer};
use crate::launch::Setting;
use crate::web::require;

const ALL: &str = "all";

#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("capacity")]
struct Capacity {
    available: u64,
    #[serde(default)]
    booked: u64,
}

impl Capacity {
    /// Tells whether there were enough.
    fn take(&mut self, count: u64) -> bool {
        transfer(count, &mut self.available, &mut self.booked).is_ok()
    }

    fn give_back(&mut self, count: u64) -> Result<()> {
        transfer(count, &mut self.booked, &mut self.available)
    }
}

pub struct Hotel;

#[pavane::handlers]
impl Hotel {
    #[step(Trip::Hotel, compensate = unbook)]
    fn book(
        &self,
        trip: &TripRequested,
        #[key(ALL)] rooms: &mut One<Capacity>,
    ) -> Outcome<RoomsBooked, NoRooms> {
        match trip.rooms {
            0 => skip(RoomsBooked { count: 0 }),
            count if rooms.or_default().take(count) => Ok(RoomsBooked { count }),
            count => reject(NoRooms { count }),
        }
    }

    fn unbook(&self, booked: &RoomsBooked, #[key(ALL)] rooms: &mut One<Capacity>) -> Result<()> {
        rooms.or_default().give_back(booked.count)
    }
}

pub struct Cars;

#[pavane::handlers]
impl Cars {
    #[step(Trip::Car, compensate = unbook)]
    fn book(
        &self,
        trip: &TripRequested,
        #[key(ALL)] cars: &mut One<Capacity>,
    ) -> Outcome<CarsBooked, NoCars> {
        match trip.cars {
            0 => skip(CarsBooked { count: 0 }),
            count if cars.or_default().take(count) => Ok(CarsBooked { count }),
            count => reject(NoCars { count }),
        }
    }

    fn unbook(&self, booked: &CarsBooked, #[key(ALL)] cars: &mut One<Capacity>) -> Result<()> {
        cars.or_default().give_back(booked.count)
    }
}

pub struct Airline;

#[pavane::handlers]
impl Airline {
    /// The trip's step is a saga of its own, which takes its verdict from the trip.
    #[step(Trip::Flight, then = booked)]
    fn fly(&self, trip: &TripRequested) -> Child<Flight, FlightBooked> {
        if trip.seats == 0 {
            skip(FlightBooked { count: 0 })
        } else {
            Ok(HoldSeats { count: trip.seats })
        }
    }

    fn booked(&self, tickets: &TicketsIssued) -> Result<FlightBooked> {
        Ok(FlightBooked {
            count: tickets.count,
        })
    }

    #[step(Flight::Hold, compensate = release)]
    fn hold(
        &self,
        wanted: &HoldSeats,
        #[key(ALL)] seats: &mut One<Capacity>,
    ) -> Outcome<SeatsHeld, NoSeats> {
        let count = wanted.count;
        if seats.or_default().take(count) {
            Ok(SeatsHeld { count })
        } else {
            reject(NoSeats { count })
        }
    }

    fn release(&self, held: &SeatsHeld, #[key(ALL)] seats: &mut One<Capacity>) -> Result<()> {
        seats.or_default().give_back(held.count)
    }

    #[step(Flight::Ticket, compensate = none)]
    fn ticket(&self, held: &SeatsHeld) -> Outcome<TicketsIssued> {
        Ok(TicketsIssued { count: held.count })
    }
}

pub async fn available(service: &Service) -> Result<Option<u64>, Error> {
    Ok(service
        .get::<Capacity>(ALL)
        .await?
        .map(|capacity| capacity.value.available))
}

pub async fn set(service: &Service, available: u64) -> Result<(), Error> {
    let change = move |capacity: &mut One<Capacity>, _: &mut Context| {
        let capacity = capacity.or_default();
        require(
            fit_together(&[available, capacity.booked]),
            "available is too large, with what is booked",
        )?;
        capacity.available = available;
        Ok(())
    };
    service.update(ALL, change).await.map(drop)
}

pub fn routes(service: Service, _: &Setting) -> Router {
    async fn show(State(service): State<Service>) -> Result<Json<Value>, Error> {
        Ok(Json(
            json!({ "available": available(&service).await?.unwrap_or(0) }),
        ))
    }
    let write = async |service: State<Service>, Body(capacity): Body<Capacity>| {
        set(&service, capacity.available).await?;
        show(service).await
    };
    Router::new()
        .route(
            &format!("/capacity/{}", service.name()),
            put(write).get(show),
        )
        .with_state(service)
}
