//! Some capacity and a trickle of trips, so that a first run has something to show. The simulation
//! uses the same data.

use std::time::Duration;

use pavane::prelude::*;

use super::capacity;
use super::flow::{BookTrip, Card, Trip};
use crate::launch::{RunningServices, Settings};

pub const SUPPLIERS: [&str; 3] = ["hotel", "car", "flight"];

/// How many rooms, cars or seats each supplier begins with.
pub const INITIAL_CAPACITY: u64 = 100_000;

/// The cards to pick from. One that is listed more often is picked more often.
const CARDS: [Card; 8] = [
    Card::Ok,
    Card::Ok,
    Card::Ok,
    Card::Webhook,
    Card::Webhook,
    Card::LostReply,
    Card::Declined,
    Card::Silent,
];

/// Seeds the suppliers that run in this process. If `trips` runs here, it then requests trips for
/// ever.
pub async fn run(services: &RunningServices, settings: &Settings) -> Result<()> {
    for name in SUPPLIERS {
        if let Some(supplier) = services.get(name)
            && capacity::available(supplier).await?.is_none()
        {
            capacity::set_available(supplier, INITIAL_CAPACITY).await?;
        }
    }

    let Some(trips) = services.get("trips") else {
        return Ok(());
    };
    loop {
        let id = format!("trip-{:08x}", fastrand::u32(..));
        let trip = random_trip(|bound| fastrand::u64(..bound));
        trips
            .start::<Trip>(&id, &trip)
            .deadline(settings.deadline)
            .await?;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..2500))).await;
    }
}

/// A trip that now and then wants more than a supplier has, or has a troublesome card.
///
/// `random_below(n)` returns a random number below `n`. The simulation passes its own, so that a
/// seed always gives the same trips.
pub fn random_trip(random_below: impl Fn(u64) -> u64) -> BookTrip {
    let random_count = || {
        if random_below(25) == 0 {
            2 * INITIAL_CAPACITY
        } else {
            random_below(4)
        }
    };
    BookTrip {
        rooms: random_count(),
        cars: random_count(),
        seats: random_count(),
        card: CARDS[random_below(CARDS.len() as u64) as usize],
    }
}
