//! Shares a saga and its events between repositories.
//!
//! This module stands for the shared crate, and so it must not use `pavane`. Its tests stand for
//! the teams' services.

use pavane_events::{Event, saga};
use serde::{Deserialize, Serialize};

saga! {
    pub Checkout(kind = "checkout", deadline = "30s") {
        Place:   NewOrder => Placed;
        Approve: Placed   => Approved | Declined;
    }
}

#[derive(Event, Serialize, Deserialize)]
#[event("orders.requested")]
pub struct NewOrder {
    pub cents: u64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("orders.placed")]
pub struct Placed {
    pub cents: u64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("payments.approved")]
pub struct Approved {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("payments.declined")]
pub struct Declined {}

mod tests {
    use pavane::prelude::*;
    use pavane::testing::Harness;

    use super::{Approved, Checkout, CheckoutRejection, Declined, NewOrder, Placed};

    struct Orders;

    #[pavane::handlers]
    impl Orders {
        #[step(Checkout::Place, compensate = none)]
        fn place(&self, order: &NewOrder) -> Outcome<Placed> {
            Ok(Placed { cents: order.cents })
        }
    }

    struct Payments;

    #[pavane::handlers]
    impl Payments {
        #[step(Checkout::Approve, compensate = none)]
        fn approve(&self, order: &Placed) -> Outcome<Approved, Declined> {
            if order.cents > 1000 {
                return reject(Declined {});
            }
            Ok(Approved {})
        }
    }

    #[tokio::test]
    async fn two_services_run_a_saga_that_was_declared_without_the_runtime() {
        let test = Harness::new();
        test.service("orders", |orders| orders.handle(Orders)).await;
        test.service("payments", |payments| payments.handle(Payments))
            .await;

        let small = test
            .run::<Checkout>("small", &NewOrder { cents: 500 })
            .await;
        let large = test
            .run::<Checkout>("large", &NewOrder { cents: 5000 })
            .await;

        assert!(small.is_committed());
        assert!(matches!(
            large,
            Verdict::Aborted(Abort::Rejected(CheckoutRejection::Declined(_)))
        ));
    }
}
