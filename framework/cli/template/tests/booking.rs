use app::flow::*;
use app::seats::{Seat, Seats};
use app::wallet::{self, Balance, Wallet};
use pavane::prelude::*;
use pavane::testing::{Harness, Simulation};

fn request(seat: &str) -> BookSeat {
    BookSeat { seat: seat.into(), customer: "customer-1".into(), cents: 4000 }
}

#[tokio::test]
async fn a_seat_that_cannot_be_paid_for_is_released() -> Result<()> {
    let test = Harness::new();
    let seats = test.service("seats", |service| service.handle(Seats)).await;
    test.service("wallet", |service| service.handle(Wallet)).await;

    let verdict = test.run::<Booking>("booking-1", &request("A1")).await;

    assert!(matches!(verdict, Verdict::Aborted(Abort::Rejected(BookingRejection::TooPoor(_)))));
    assert!(seats.get::<Seat>("A1").await?.is_none());
    Ok(())
}

#[test]
fn money_and_seats_agree_whatever_crashes() {
    Simulation::check(0..20, async |test| {
        test.service("seats", |service| service.handle(Seats)).await;
        wallet::open(&test.service("wallet", |service| service.handle(Wallet)).await, "customer-1", 20_000).await.unwrap();

        test.storm(async {
            for number in 0..10 {
                test.insist::<Booking>(&format!("booking-{number}"), &request(&format!("A{}", test.random(8)))).await;
            }
        })
        .await;

        let seats = test.replica("seats").await.list::<Seat>(None, 100).await.unwrap().len() as u64;
        let Balance(left) = test.replica("wallet").await.get("customer-1").await.unwrap().unwrap().value;
        test.require(left + seats * 4000 == 20_000, format!("{seats} seats are held, and {left} cents are left"));
    });
}
