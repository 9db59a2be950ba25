//! Both tests run the real handlers, with no server and in virtual time.

use app::flow::{BookSeat, Booking, BookingRejection};
use app::seats::{Seat, Seats};
use app::wallet::{self, Balance, Wallet};
use pavane::prelude::*;
use pavane::testing::{Harness, Simulation};

const PRICE: u64 = 4000;
const OPENING_BALANCE: u64 = 20_000;

fn request(seat: &str) -> BookSeat {
    BookSeat {
        seat: seat.into(),
        customer: "customer-1".into(),
        cents: PRICE,
    }
}

async fn start_services(test: &Harness) {
    test.service("seats", |seats| seats.handle(Seats)).await;
    test.service("wallet", |wallet| wallet.handle(Wallet)).await;
}

#[tokio::test]
async fn a_seat_that_cannot_be_paid_for_is_released() -> Result<()> {
    let test = Harness::new();
    start_services(&test).await;

    let verdict = test.run::<Booking>("booking-1", &request("A1")).await;

    assert!(matches!(
        verdict,
        Verdict::Aborted(Abort::Rejected(BookingRejection::TooPoor(_)))
    ));
    let seats = test.replica("seats").await;
    assert!(seats.get::<Seat>("A1").await?.is_none());
    Ok(())
}

/// Runs the scenario once for each of 20 seeds. Each seed brings other faults.
#[test]
fn money_and_seats_agree_whatever_crashes() {
    Simulation::check(0..20, async |test| {
        book_seats_in_a_storm(test).await.unwrap();
    });
}

async fn book_seats_in_a_storm(test: &Harness) -> Result<()> {
    start_services(test).await;
    let wallet = test.replica("wallet").await;
    wallet::open(&wallet, "customer-1", OPENING_BALANCE).await?;

    // During the storm, replicas crash and messages are lost, doubled and reordered.
    let bookings = async {
        for number in 0..10 {
            let id = format!("booking-{number}");
            let seat = format!("A{}", test.random(8));
            test.insist::<Booking>(&id, &request(&seat)).await;
        }
    };
    test.storm(bookings).await;

    // The earlier replicas may have crashed, so ask for running ones.
    let seats = test.replica("seats").await;
    let wallet = test.replica("wallet").await;
    let held = seats.list::<Seat>(None, 100).await?.len() as u64;
    let balance = wallet.get::<Balance>("customer-1").await?.unwrap();
    let left = balance.value.cents;
    test.require(
        left + held * PRICE == OPENING_BALANCE,
        format!("{held} seats are held, and {left} cents are left"),
    );
    Ok(())
}
