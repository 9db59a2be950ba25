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

pub async fn come_and_go(test: &Harness) {
    test.service("hall", |service| service).await;
    let visit = async |seat: u64, leaves: bool| {
        sleep(Duration::from_millis(300 * seat + test.random(10))).await;
        let hall = test.replica("hall").await;
        let key = seat.to_string();
        let take = |seat: &mut One<Seat>, _: &mut Context| {
            seat.set(Seat);
            Ok(())
        };
        let give_up = |seat: &mut One<Seat>, _: &mut Context| {
            seat.delete();
            Ok(())
        };
        if hall.update(&key, take).await.is_ok() && leaves {
            let _ = hall.update(&key, give_up).await;
        }
    };
    test.storm(join_all(
        (0..SEATS).flat_map(|seat| [visit(seat, false), visit(seat, true)]),
    ))
    .await;
}
