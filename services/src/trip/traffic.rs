//! Some capacity and a trickle of trips, so that a first run has something to show.

use std::time::Duration;

use pavane::prelude::*;

use super::capacity;
use super::flow::{BookTrip, Card, Trip};
use crate::launch::{Running, Setting};

pub const SUPPLIERS: [&str; 3] = ["hotel", "car", "flight"];
pub const CAPACITY: u64 = 100_000;

/// A trip that now and then wants too much, or has a troublesome card. `below` picks a number below its argument.
pub fn trip(below: impl Fn(u64) -> u64) -> BookTrip {
    let count = || {
        if below(25) == 0 {
            2 * CAPACITY
        } else {
            below(4)
        }
    };
    let cards = [
        Card::Ok,
        Card::Ok,
        Card::Ok,
        Card::Webhook,
        Card::Webhook,
        Card::LostReply,
        Card::Declined,
        Card::Silent,
    ];
    BookTrip {
        rooms: count(),
        cars: count(),
        seats: count(),
        card: cards[below(8) as usize],
    }
}

pub async fn run(services: Running, setting: Setting) -> Result<()> {
    for supplier in SUPPLIERS.iter().filter_map(|name| services.get(name)) {
        if capacity::available(supplier).await?.is_none() {
            capacity::set(supplier, CAPACITY).await?;
        }
    }
    let Some(trips) = services.get("trips") else {
        return Ok(());
    };
    loop {
        let id = format!("trip-{:08x}", fastrand::u32(..));
        trips
            .start::<Trip>(&id, &trip(|bound| fastrand::u64(..bound)))
            .deadline(setting.deadline)
            .await?;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..2500))).await;
    }
}
