use pavane::prelude::*;

use crate::flow::*;

#[derive(Entity, Serialize, Deserialize)]
#[entity("seat")]
pub struct Seat {
    pub customer: String,
}

pub struct Seats;

#[pavane::handlers]
impl Seats {
    #[step(Booking::Hold, compensate = release)]
    fn hold(&self, it: &BookSeat, #[key(&it.seat)] seat: &mut One<Seat>) -> Outcome<SeatHeld, SeatTaken> {
        if seat.is_some() {
            return reject(SeatTaken {});
        }
        seat.set(Seat { customer: it.customer.clone() });
        Ok(SeatHeld { customer: it.customer.clone(), cents: it.cents })
    }

    fn release(&self, it: &BookSeat, #[key(&it.seat)] seat: &mut One<Seat>) {
        seat.delete();
    }
}
