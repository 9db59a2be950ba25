//! A step is added to the checkout and a field renamed, by a rolling deploy under load.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use pavane::prelude::*;
use pavane_tests::eventually;
use pavane_tests::system::System;

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("sum")]
struct Sum(u64);

/// One build of the system. `$field` is what it calls the order's amount.
macro_rules! build {
    ($field:ident, $version:literal, $plan:tt) => {
        use super::*;

        #[derive(Event, Serialize, Deserialize)]
        #[event("orders.wanted")]
        pub struct Order(pub u64);

        #[derive(Event, Serialize, Deserialize)]
        #[event("orders.placed", version = $version, upcast = rename)]
        pub struct Placed {
            $field: u64,
        }

        #[derive(Event, Serialize, Deserialize)]
        #[event("payments.charged")]
        pub struct Charged;

        #[derive(Debug, Event, Serialize, Deserialize)]
        #[event("payments.declined")]
        pub struct Declined;

        saga! { pub Checkout(deadline = "10m") $plan }

        pub struct Orders;

        #[pavane::handlers]
        impl Orders {
            #[step(Checkout::Place, compensate = cancel)]
            fn place(&self, order: &Order, #[key("sum")] sum: &mut One<Sum>) -> Outcome<Placed> {
                sum.or_default().0 += order.0;
                Ok(Placed { $field: order.0 })
            }

            fn cancel(&self, placed: &Placed, #[key("sum")] sum: &mut One<Sum>) {
                sum.or_default().0 -= placed.$field;
            }
        }

        pub struct Payments;

        #[pavane::handlers]
        impl Payments {
            #[step(Checkout::Charge, compensate = keep)]
            fn charge(&self, placed: &Placed, #[key("sum")] sum: &mut One<Sum>) -> Outcome<Charged, Declined> {
                sum.or_default().0 += placed.$field;
                if placed.$field.is_multiple_of(5) { reject(Declined) } else { Ok(Charged) }
            }
        }
    };
}

fn rename(_: u32, body: &mut serde_json::Value) -> Result<()> {
    body["cents"] = body["amount"].take();
    Ok(())
}

mod old {
    build!(amount, 1, { Place: Order => Placed; Charge: Placed => Charged | Declined; });
}

mod new {
    build!(cents, 2, { Place: Order => Placed; Review: Placed => Reviewed; Charge: Placed after Review => Charged | Declined; });

    #[derive(Event, Serialize, Deserialize)]
    #[event("fraud.reviewed")]
    pub struct Reviewed;

    pub struct Fraud;

    #[pavane::handlers]
    impl Fraud {
        #[step(Checkout::Review, compensate = keep)]
        fn review(&self, _: &Placed, #[key("sum")] reviews: &mut One<Sum>) -> Outcome<Reviewed> {
            reviews.or_default().0 += 1;
            Ok(Reviewed)
        }
    }
}

async fn roll(owner_first: bool) -> Result<()> {
    let system = System::new(1, true);
    let start = async |name: &str, is_new: bool| {
        let service = Service::builder(name, system.config());
        let service = match (name, is_new) {
            ("orders", false) => service.handle(old::Orders),
            ("orders", true) => service.handle(new::Orders),
            ("payments", false) => service.handle(old::Payments),
            ("payments", true) => service.handle(new::Payments),
            _ => service.handle(new::Fraud),
        };
        service.spawn().await.unwrap()
    };
    let replicas = Mutex::new(Vec::new());
    for name in ["orders", "orders", "payments", "payments"] {
        let service = start(name, false).await;
        replicas.lock().push((service, false));
    }
    let (placed, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let load = async {
        while !is_done.load(Ordering::SeqCst) {
            let number = placed.load(Ordering::SeqCst);
            let (owner, is_new) = fastrand::choice(Vec::from_iter(
                replicas.lock().iter().filter(|(it, _)| it.name() == "orders").cloned(),
            ))
            .unwrap();
            let started = match is_new {
                true => owner.start::<new::Checkout>(&number.to_string(), &new::Order(number)).await.map(drop),
                false => owner.start::<old::Checkout>(&number.to_string(), &old::Order(number)).await.map(drop),
            };
            placed.fetch_add(started.is_ok().into(), Ordering::SeqCst);
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let deploy = async {
        let names = if owner_first {
            ["orders", "orders", "payments", "payments", "fraud"]
        } else {
            ["fraud", "payments", "payments", "orders", "orders"]
        };
        for name in names {
            let (service, goal) = (start(name, true).await, placed.load(Ordering::SeqCst) + 40);
            replicas.lock().push((service, true));
            eventually("both builds have had orders", async || (placed.load(Ordering::SeqCst) > goal).then_some(()))
                .await;
            let old = replicas.lock().extract_if(.., |(it, is_new)| it.name() == name && !*is_new).next();
            if let Some((old, _)) = old {
                old.stop().await.unwrap();
            }
        }
        is_done.store(true, Ordering::SeqCst);
    };
    tokio::join!(load, deploy);

    let (replicas, placed) = (replicas.into_inner(), placed.into_inner());
    let owner = &replicas.iter().find(|(it, _)| it.name() == "orders").unwrap().0;
    for number in 0..placed {
        let saga = owner.saga::<new::Checkout>(&number.to_string()).await?.unwrap();
        assert_eq!(
            tokio::time::timeout(std::time::Duration::from_secs(90), saga.settled()).await??.is_committed(),
            number % 5 > 0
        );
    }
    for (service, _) in replicas {
        let sum = service.get::<Sum>("sum").await?.unwrap().value.0;
        let is_right = if service.name() == "fraud" {
            (1..placed).contains(&sum) || owner_first && sum == placed
        } else {
            sum == (0..placed).filter(|number| number % 5 > 0).sum::<u64>()
        };
        assert!(is_right && service.parked(1).await?.is_empty(), "{} has {sum} of {placed} orders", service.name());
        service.stop().await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_owner_first() -> Result<()> {
    roll(true).await
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_owner_last() -> Result<()> {
    roll(false).await
}
