//! Rolling deploys under load, and what `pavane check` and `doctor` say of builds that differ.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use pavane::ServiceBuilder;
use pavane::prelude::*;
use pavane_tests::eventually;
use pavane_tests::system::System;

use crate::printed;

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
                replicas
                    .lock()
                    .iter()
                    .filter(|(it, _)| it.name() == "orders")
                    .cloned(),
            ))
            .unwrap();
            let started = match is_new {
                true => owner
                    .start::<new::Checkout>(&number.to_string(), &new::Order(number))
                    .await
                    .map(drop),
                false => owner
                    .start::<old::Checkout>(&number.to_string(), &old::Order(number))
                    .await
                    .map(drop),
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
            eventually("both builds have had orders", async || {
                (placed.load(Ordering::SeqCst) > goal).then_some(())
            })
            .await;
            let old = replicas
                .lock()
                .extract_if(.., |(it, is_new)| it.name() == name && !*is_new)
                .next();
            if let Some((old, _)) = old {
                old.stop().await.unwrap();
            }
        }
        is_done.store(true, Ordering::SeqCst);
    };
    tokio::join!(load, deploy);

    let (replicas, placed) = (replicas.into_inner(), placed.into_inner());
    let owner = &replicas
        .iter()
        .find(|(it, _)| it.name() == "orders")
        .unwrap()
        .0;
    for number in 0..placed {
        let saga = owner
            .saga::<new::Checkout>(&number.to_string())
            .await?
            .unwrap();
        assert_eq!(
            tokio::time::timeout(std::time::Duration::from_secs(90), saga.settled())
                .await??
                .is_committed(),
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
        assert!(
            is_right && service.parked(1).await?.is_empty(),
            "{} has {sum} of {placed} orders",
            service.name()
        );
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

/// One team's copy of a saga, and its handlers. The teams' copies differ in the names of events, and in the plan.
macro_rules! team {
    ($team:ident, $held:literal, $refused:literal, $plan:tt) => {
        #[allow(dead_code)]
        mod $team {
            use super::*;

            #[derive(Event, Serialize, Deserialize)]
            #[event("trips.wanted")]
            pub struct Wanted;

            #[derive(Event, Serialize, Deserialize)]
            #[event("trips.opened")]
            pub struct Opened;

            #[derive(Event, Serialize, Deserialize)]
            #[event($held)]
            pub struct Held;

            #[derive(Debug, Event, Serialize, Deserialize)]
            #[event($refused)]
            pub struct Refused;

            #[derive(Event, Serialize, Deserialize)]
            #[event("cards.paid")]
            pub struct Paid;

            saga! { pub Trip $plan }

            struct Trips;
            struct Seats;
            struct Cards;

            #[pavane::handlers]
            impl Trips {
                #[step(Trip::Open, compensate = none)]
                fn open(&self, _: &Wanted) -> Outcome<Opened> {
                    Ok(Opened)
                }
            }

            #[pavane::handlers]
            impl Seats {
                #[step(Trip::Hold, compensate = none)]
                fn hold(&self) -> Outcome<Held, Refused> {
                    Ok(Held)
                }
            }

            #[pavane::handlers]
            impl Cards {
                #[step(Trip::Pay, compensate = none)]
                fn pay(&self) -> Outcome<Paid> {
                    Ok(Paid)
                }
            }

            pub fn service(name: &str, system: &System) -> ServiceBuilder {
                let service = Service::builder(name, system.config());
                match name {
                    "trips" => service.handle(Trips),
                    "seats" => service.handle(Seats),
                    _ => service.handle(Cards),
                }
            }
        }
    };
}

team!(agreed, "seats.held", "seats.refused", { Open: Wanted => Opened; Hold: Opened => Held | Refused; Pay: Held => Paid; });
team!(renamed, "seats.kept", "seats.refused", { Open: Wanted => Opened; Hold: Opened => Held | Refused; Pay: Held => Paid; });
team!(renamed_refusal, "seats.held", "seats.full", { Open: Wanted => Opened; Hold: Opened => Held | Refused; Pay: Held => Paid; });
team!(pivoted, "seats.held", "seats.refused", { Open: Wanted => Opened; Hold: Opened => Held | Refused; Pay: Held => Paid, pivot; });
team!(waiting, "seats.held", "seats.refused", { Open: Wanted => Opened; Hold: Opened => Held | Refused; Pay: Opened after Hold => Paid; });
team!(parallel, "seats.held", "seats.refused", { Open: Wanted => Opened; Hold: Opened => Held | Refused; Pay: Opened => Paid; });

const TEAMS: [&str; 3] = ["trips", "seats", "cards"];

async fn running(
    system: &System,
    services: impl IntoIterator<Item = ServiceBuilder>,
) -> Vec<Service> {
    let mut running = Vec::new();
    for service in services {
        running.push(service.spawn().await.unwrap());
    }
    let operator = system.operator().await;
    let have_announced =
        async || (operator.extent().await.ok()?.messages >= running.len() as u64).then_some(());
    eventually("each has published its manifest", have_announced).await;
    running
}

fn check(system: &System, build: serde_json::Value, code: i32) -> String {
    let file = system.folder().join("build.json");
    std::fs::write(&file, build.to_string()).unwrap();
    printed(system.pavane(&["check", file.to_str().unwrap()]), code)
}

#[tokio::test(flavor = "multi_thread")]
async fn check_names_what_differs_between_the_teams_copies_of_a_plan() {
    let system = System::new(1, false);
    let _running = running(&system, TEAMS.map(|name| agreed::service(name, &system))).await;
    check(
        &system,
        pavane::manifests(&TEAMS.map(|name| agreed::service(name, &system))),
        0,
    );
    // A change that every team makes at once is no mismatch.
    check(
        &system,
        pavane::manifests(&TEAMS.map(|name| renamed::service(name, &system))),
        0,
    );
    check(
        &system,
        pavane::manifests(&TEAMS.map(|name| pivoted::service(name, &system))),
        0,
    );
    for (build, problem) in [
        (
            renamed::service("seats", &system),
            "takes seats.held, which no step before it emits: trip.Hold in seats emits seats.kept",
        ),
        (
            renamed::service("cards", &system),
            "trip.Pay in cards takes seats.kept",
        ),
        (
            renamed_refusal::service("seats", &system),
            "emits seats.full, and trip.Open in trips would never hear of it",
        ),
        (
            pivoted::service("cards", &system),
            "trip.Pay has no undo in cards",
        ),
    ] {
        let problems = check(&system, pavane::manifests(&[build]), 1);
        assert!(
            problems.contains(problem) && problems.contains("problems found: 1"),
            "{problems}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_names_an_event_that_a_running_step_waits_for_under_another_name() {
    let system = System::new(1, false);
    let services = [
        waiting::service("trips", &system),
        renamed::service("seats", &system),
        waiting::service("cards", &system),
    ];
    let _running = running(&system, services).await;
    let problems = printed(system.pavane(&["doctor"]), 1);
    assert!(
        problems.contains("emits seats.kept, and trip.Pay in cards would never hear of it"),
        "{problems}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn check_names_a_step_that_does_not_know_that_the_owner_puts_it_after_another() {
    let system = System::new(1, false);
    let _running = running(&system, TEAMS.map(|name| parallel::service(name, &system))).await;
    let problems = check(
        &system,
        pavane::manifests(&[waiting::service("trips", &system)]),
        1,
    );
    assert!(
        problems.contains("in its plan it does not come after Hold"),
        "{problems}"
    );
    check(
        &system,
        pavane::manifests(&[waiting::service("cards", &system)]),
        0,
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_manifest_without_contracts_raises_no_false_alarm() {
    let system = System::new(1, false);
    let services = running(&system, TEAMS.map(|name| waiting::service(name, &system))).await;
    services[2].stop().await.unwrap();
    services[0]
        .start::<waiting::Trip>("open", &waiting::Wanted)
        .await
        .unwrap();
    let mut build = pavane::manifests(&TEAMS.map(|name| waiting::service(name, &system)));
    for name in TEAMS {
        assert!(
            build[name]["handlers"][0]
                .as_object_mut()
                .unwrap()
                .remove("contract")
                .is_some()
        );
    }
    let has_seen_it = async || {
        check(&system, build.clone(), 0)
            .contains("1 sagas in flight")
            .then_some(())
    };
    eventually("the saga is in the stream", has_seen_it).await;
}
