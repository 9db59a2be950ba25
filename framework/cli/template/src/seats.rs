//! The seats service. It serves the first step, so it owns each booking and decides its verdict.

use pavane::prelude::*;

use crate::flow::{BookSeat, Booking, SeatHeld, SeatTaken};

/// A seat that somebody holds. A free seat has no entity.
#[derive(Entity, Serialize, Deserialize)]
#[entity("seat")]
pub struct Seat {
    pub customer: String,
}

pub struct Seats;

#[pavane::handlers]
impl Seats {
    /// Pavane loads the seat that `#[key]` names, and commits its change with the returned event.
    #[step(Booking::Hold, compensate = release)]
    fn hold(
        &self,
        request: &BookSeat,
        #[key(&request.seat)] seat: &mut One<Seat>,
    ) -> Outcome<SeatHeld, SeatTaken> {
        if seat.is_some() {
            return reject(SeatTaken {});
        }
        seat.set(Seat {
            customer: request.customer.clone(),
        });
        Ok(SeatHeld {
            customer: request.customer.clone(),
            cents: request.cents,
        })
    }

    /// Runs if the booking is aborted after `hold` has succeeded.
    fn release(&self, request: &BookSeat, #[key(&request.seat)] seat: &mut One<Seat>) {
        seat.delete();
    }
}
