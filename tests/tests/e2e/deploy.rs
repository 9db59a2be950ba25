//! A rolling deploy under load, to a build that renames an event's field and adds a step.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pavane::prelude::*;
use pavane_tests::system::System;
use pavane_tests::wait_until;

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
            fn charge(
                &self,
                placed: &Placed,
                #[key("sum")] sum: &mut One<Sum>,
            ) -> Outcome<Charged, Declined> {
                sum.or_default().0 += placed.$field;
                if placed.$field.is_multiple_of(5) {
                    reject(Declined)
                } else {
                    Ok(Charged)
                }
            }
        }
    };
}

/// Turns the body of the old `Placed` into that of the new one.
fn rename(_: u32, body: &mut serde_json::Value) -> Result<()> {
    body["cents"] = body["amount"].take();
    Ok(())
}

mod old {
    build!(amount, 1, {
        Place: Order => Placed;
        Charge: Placed => Charged | Declined;
    });
}

mod new {
    build!(cents, 2, {
        Place: Order => Placed;
        Review: Placed => Reviewed;
        Charge: Placed after Review => Charged | Declined;
    });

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

#[derive(Clone, Copy, PartialEq)]
enum Build {
    Old,
    New,
}

#[derive(Clone)]
struct Replica {
    service: Service,
    build: Build,
}

/// When the deploy reaches `orders`, which owns the saga and so decides its plan.
#[derive(Clone, Copy, PartialEq)]
enum OwnerIs {
    First,
    Last,
}

/// The services that run, and the orders that they have been given.
struct Fleet {
    system: System,
    replicas: Mutex<Vec<Replica>>,
    /// How many orders have been started. Each order's id and amount are its number.
    placed: AtomicU64,
    is_deployed: AtomicBool,
}

impl Fleet {
    async fn start_replica(&self, name: &str, build: Build) {
        let builder = Service::builder(name, self.system.config());
        let builder = match (name, build) {
            ("orders", Build::Old) => builder.handle(old::Orders),
            ("orders", Build::New) => builder.handle(new::Orders),
            ("payments", Build::Old) => builder.handle(old::Payments),
            ("payments", Build::New) => builder.handle(new::Payments),
            _ => builder.handle(new::Fraud),
        };
        let service = builder.spawn().await.unwrap();
        self.replicas.lock().push(Replica { service, build });
    }

    fn random_owner(&self) -> Replica {
        let mut owners = self.replicas.lock().clone();
        owners.retain(|replica| replica.service.name() == "orders");
        fastrand::choice(owners).unwrap()
    }

    fn placed(&self) -> u64 {
        self.placed.load(Ordering::SeqCst)
    }

    /// Places one order after another until the deploy is done. A start that fails is tried again.
    async fn place_orders(&self) {
        while !self.is_deployed.load(Ordering::SeqCst) {
            let number = self.placed();
            let id = number.to_string();
            let Replica { service, build } = self.random_owner();
            let has_started = match build {
                Build::Old => service
                    .start::<old::Checkout>(&id, &old::Order(number))
                    .await
                    .is_ok(),
                Build::New => service
                    .start::<new::Checkout>(&id, &new::Order(number))
                    .await
                    .is_ok(),
            };
            if has_started {
                self.placed.fetch_add(1, Ordering::SeqCst);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// For each name, starts a new replica, lets it run beside the others, and stops an old one.
    async fn deploy(&self, names: [&str; 5]) {
        for name in names {
            self.start_replica(name, Build::New).await;
            let goal = self.placed() + 40;
            wait_until("both builds have had orders", async || self.placed() > goal).await;

            let is_old = |replica: &mut Replica| {
                replica.service.name() == name && replica.build == Build::Old
            };
            let old = self.replicas.lock().extract_if(.., is_old).next();
            if let Some(old) = old {
                old.service.stop().await.unwrap();
            }
        }
        self.is_deployed.store(true, Ordering::SeqCst);
    }
}

/// `payments` declines every fifth amount.
fn is_accepted(number: u64) -> bool {
    !number.is_multiple_of(5)
}

async fn deploy_under_load(owner_is: OwnerIs) -> Result<()> {
    let fleet = Fleet {
        system: System::on_postgres(),
        replicas: Mutex::default(),
        placed: AtomicU64::new(0),
        is_deployed: AtomicBool::new(false),
    };
    for name in ["orders", "orders", "payments", "payments"] {
        fleet.start_replica(name, Build::Old).await;
    }

    let names = match owner_is {
        OwnerIs::First => ["orders", "orders", "payments", "payments", "fraud"],
        OwnerIs::Last => ["fraud", "payments", "payments", "orders", "orders"],
    };
    tokio::join!(fleet.place_orders(), fleet.deploy(names));

    let placed = fleet.placed();
    let owner = fleet.random_owner().service;
    for number in 0..placed {
        let saga = owner
            .saga::<new::Checkout>(&number.to_string())
            .await?
            .unwrap();
        let verdict = tokio::time::timeout(Duration::from_secs(90), saga.settled()).await??;
        assert_eq!(verdict.is_committed(), is_accepted(number));
    }

    let accepted_sum: u64 = (0..placed).filter(|&number| is_accepted(number)).sum();
    let replicas = std::mem::take(&mut *fleet.replicas.lock());
    for Replica { service, .. } in replicas {
        let name = service.name();
        let sum = service.get::<Sum>("sum").await?.unwrap().value.0;
        if name == "fraud" {
            // Only the orders that a new owner started are reviewed.
            let most = match owner_is {
                OwnerIs::First => placed,
                OwnerIs::Last => placed - 1,
            };
            assert!(
                (1..=most).contains(&sum),
                "fraud has reviewed {sum} of {placed} orders"
            );
        } else {
            assert_eq!(sum, accepted_sum, "in {name}, after {placed} orders");
        }
        let parked = service.parked(1).await?;
        assert!(parked.is_empty(), "{name} has parked work");
        service.stop().await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn every_order_counts_once_when_the_owner_is_deployed_first() -> Result<()> {
    deploy_under_load(OwnerIs::First).await
}

#[tokio::test(flavor = "multi_thread")]
async fn every_order_counts_once_when_the_owner_is_deployed_last() -> Result<()> {
    deploy_under_load(OwnerIs::Last).await
}
