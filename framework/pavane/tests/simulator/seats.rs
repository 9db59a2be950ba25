//! Seats that callers take and give up all at once, so that their entities come and go.

use std::time::Duration;

use futures_util::future::join_all;
use pavane::prelude::*;
use pavane::testing::Harness;
use tokio::time::sleep;

const SEATS: u64 = 12;

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("seat")]
struct Seat;

/// Whether a visitor keeps the seat, or gives it up at once.
#[derive(Clone, Copy, PartialEq)]
enum Visitor {
    Stays,
    Leaves,
}

/// Two visitors race for each seat in a storm.
pub async fn come_and_go(test: &Harness) {
    test.service("hall", |service| service).await;

    let mut visits = Vec::new();
    for seat in 0..SEATS {
        visits.push(visit(test, seat, Visitor::Stays));
        visits.push(visit(test, seat, Visitor::Leaves));
    }
    test.storm(join_all(visits)).await;
}

async fn visit(test: &Harness, seat: u64, visitor: Visitor) {
    sleep(Duration::from_millis(300 * seat + test.random(10))).await;
    let hall = test.replica("hall").await;
    let key = seat.to_string();

    // A visitor does not ask again when a fault makes a call fail.
    let taken = hall.update(&key, take).await;
    if taken.is_ok() && visitor == Visitor::Leaves {
        let _ = hall.update(&key, give_up).await;
    }
}

fn take(seat: &mut One<Seat>, _: &mut Context) -> Result<()> {
    seat.set(Seat);
    Ok(())
}

fn give_up(seat: &mut One<Seat>, _: &mut Context) -> Result<()> {
    seat.delete();
    Ok(())
}
