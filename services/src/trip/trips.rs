//! The `trips` service takes requests for trips over HTTP, and starts a saga for each.
//!
//! It serves the first step, `Request`, so it owns the saga. It works as the shop's `orders` does,
//! and also shows how the rejection of a child saga reaches the owner.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::put;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::{Body, Wait};
use serde_json::{Value, json};

use super::flow::*;
use crate::web::{Status, get_or_404, start_was_lost};

/// A trip and how it has turned out. Its key is the trip's id, which is also the id of its saga.
#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("trip")]
struct Booking {
    request: BookTrip,
    status: Status,
    /// Why the trip was cancelled.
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
        let Some(cents) = request.price_cents() else {
            return fatal("the trip costs more than can be counted");
        };

        booking.set(Booking {
            request: request.clone(),
            status: Status::Pending,
            reason: None,
        });
        Ok(TripRequested {
            rooms: request.rooms,
            cars: request.cars,
            seats: request.seats,
            cents,
            card: request.card,
        })
    }

    fn confirm(&self, #[key] booking: &mut One<Booking>) -> Result<()> {
        booking.existing()?.status = Status::Confirmed;
        Ok(())
    }

    /// Compensations run in the reverse order of the steps. So when this one runs, the card has
    /// been refunded and every supplier has taken its booking back.
    fn cancel(&self, #[key] booking: &mut One<Booking>, call: &Call) -> Result<()> {
        let booking = booking.existing()?;
        booking.status = Status::Cancelled;
        booking.reason = call.aborted_by::<Trip>().map(abort_reason);
        Ok(())
    }
}

fn abort_reason(abort: Abort<Trip>) -> String {
    let reason = match abort {
        Abort::Rejected(rejection) => match rejection {
            TripRejection::NoRooms(_) => "no_rooms",
            TripRejection::NoCars(_) => "no_cars",
            // The variant for a child saga holds that saga's own rejection.
            TripRejection::Flight(FlightRejection::NoSeats(_)) => "no_seats",
            TripRejection::CardDeclined(_) => "declined",
        },
        Abort::Deadline => "deadline",
        _ => "requested",
    };
    reason.to_owned()
}

#[derive(Clone)]
struct RouteState {
    trips: Service,
    deadline: Duration,
}

/// The trips that these routes start get this `deadline`, in place of the one in `saga!`.
pub fn routes(trips: Service, deadline: Duration) -> Router {
    Router::new()
        .route("/trips/{id}", put(put_trip).get(get_trip))
        .with_state(RouteState { trips, deadline })
}

/// Requests a trip, and waits up to `?wait=SECONDS` for its saga to settle. The caller picks the
/// id, so it can safely repeat the request.
async fn put_trip(
    State(RouteState { trips, deadline }): State<RouteState>,
    Path(id): Path<String>,
    Wait(wait): Wait,
    Body(request): Body<BookTrip>,
) -> Result<Json<Value>, Error> {
    if request.price_cents().is_none() {
        let problem = "rooms, cars and seats together cost more than an amount can hold";
        return Err(Error::Invalid(problem.into()));
    }

    // A booking outlives Pavane's record of the saga, so looking for it first keeps its id taken.
    let saga = match trips.get::<Booking>(&id).await? {
        None => {
            let start = trips.start::<Trip>(&id, &request).deadline(deadline);
            Some(start.await?)
        }
        Some(booking) if booking.value.request == request => trips.saga::<Trip>(&id).await?,
        Some(_) => {
            let problem = format!("the trip {id:?} was requested with another body");
            return Err(Error::Conflict(problem));
        }
    };

    if let Some(saga) = saga
        && !wait.is_zero()
    {
        // The saga goes on if the wait times out. Either way, the booking says how far it has come.
        let _ = tokio::time::timeout(wait, saga.settled()).await;
    }

    match trips.get::<Booking>(&id).await? {
        Some(booking) => Ok(booking_json(&id, &booking.value)),
        None => Err(start_was_lost()),
    }
}

async fn get_trip(
    State(RouteState { trips, .. }): State<RouteState>,
    Path(id): Path<String>,
) -> Result<Json<Value>, Error> {
    let booking = get_or_404::<Booking>(&trips, &id).await?;
    Ok(booking_json(&id, &booking.value))
}

fn booking_json(id: &str, booking: &Booking) -> Json<Value> {
    Json(json!({ "id": id, "status": booking.status, "reason": booking.reason }))
}
