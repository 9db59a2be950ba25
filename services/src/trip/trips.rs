//! Takes requests for trips, and owns their sagas.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::put;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::{Body, Wait};
use serde_json::{Value, json};

use super::flow::*;
use crate::launch::Setting;
use crate::web::{Status, found, lost_start, reason, require, settled_within};

#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("trip")]
struct Booking {
    request: BookTrip,
    status: Status,
    reason: Option<String>,
}

pub struct Trips;

#[pavane::handlers]
impl Trips {
    #[step(Trip::Request, complete = confirm, compensate = cancel)]
    fn request(
        &self,
        request: &BookTrip,
        #[key] booking: &mut One<Booking>,
    ) -> Outcome<TripRequested> {
        let Some(cents) = request.cents() else {
            return fatal("the trip costs more than can be counted");
        };
        booking.set(Booking {
            request: request.clone(),
            status: Status::Pending,
            reason: None,
        });
        let &BookTrip {
            rooms,
            cars,
            seats,
            card,
        } = request;
        Ok(TripRequested {
            rooms,
            cars,
            seats,
            cents,
            card,
        })
    }

    fn confirm(&self, #[key] booking: &mut One<Booking>) -> Result<()> {
        booking
            .existing()
            .map(|booking| booking.status = Status::Confirmed)
    }

    fn cancel(&self, #[key] booking: &mut One<Booking>, call: &Call) -> Result<()> {
        let booking = booking.existing()?;
        booking.status = Status::Cancelled;
        booking.reason = reason::<Trip>(call, |rejection| match rejection {
            TripRejection::NoRooms(_) => "no_rooms",
            TripRejection::NoCars(_) => "no_cars",
            TripRejection::Flight(FlightRejection::NoSeats(_)) => "no_seats",
            TripRejection::CardDeclined(_) => "declined",
        });
        Ok(())
    }
}

pub fn routes(trips: Service, setting: &Setting) -> Router {
    Router::new()
        .route("/trips/{id}", put(book).get(show))
        .with_state((trips, setting.deadline))
}

type Agency = State<(Service, Duration)>;

async fn book(
    agency: Agency,
    Path(id): Path<String>,
    Wait(wait): Wait,
    Body(request): Body<BookTrip>,
) -> Result<Json<Value>, Error> {
    let State((trips, deadline)) = &agency;
    require(
        request.cents().is_some(),
        "rooms, cars and seats together cost more than an amount can hold",
    )?;
    let saga = match trips.get::<Booking>(&id).await? {
        None => Some(
            trips
                .start::<Trip>(&id, &request)
                .deadline(*deadline)
                .await?,
        ),
        Some(booking) if booking.value.request == request => trips.saga(&id).await?,
        Some(_) => {
            return Err(Error::Conflict(format!(
                "the trip {id:?} was requested with another body"
            )));
        }
    };
    settled_within(wait, saga).await;
    show(agency, Path(id)).await.map_err(lost_start)
}

async fn show(State((trips, _)): Agency, Path(id): Path<String>) -> Result<Json<Value>, Error> {
    let booking = found::<Booking>(&trips, &id).await?.value;
    Ok(Json(
        json!({ "id": id, "status": booking.status, "reason": booking.reason }),
    ))
}
