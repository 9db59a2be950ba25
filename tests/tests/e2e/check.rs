//! What `pavane check` and `pavane doctor` say of builds whose copies of a saga differ.

use pavane::ServiceBuilder;
use pavane::prelude::*;
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::support::printed;

/// One team's copy of a saga, and its handlers. The teams' copies differ in the names of events,
/// and in the plan.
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

team!(agreed, "seats.held", "seats.refused", {
    Open: Wanted => Opened;
    Hold: Opened => Held | Refused;
    Pay: Held => Paid;
});
team!(renamed, "seats.kept", "seats.refused", {
    Open: Wanted => Opened;
    Hold: Opened => Held | Refused;
    Pay: Held => Paid;
});
team!(renamed_refusal, "seats.held", "seats.full", {
    Open: Wanted => Opened;
    Hold: Opened => Held | Refused;
    Pay: Held => Paid;
});
team!(pivoted, "seats.held", "seats.refused", {
    Open: Wanted => Opened;
    Hold: Opened => Held | Refused;
    Pay: Held => Paid, pivot;
});
team!(waiting, "seats.held", "seats.refused", {
    Open: Wanted => Opened;
    Hold: Opened => Held | Refused;
    Pay: Opened after Hold => Paid;
});
team!(parallel, "seats.held", "seats.refused", {
    Open: Wanted => Opened;
    Hold: Opened => Held | Refused;
    Pay: Opened => Paid;
});

const TEAMS: [&str; 3] = ["trips", "seats", "cards"];

/// Starts the services, and waits until each has published its manifest.
async fn spawn_and_announce(
    system: &System,
    services: impl IntoIterator<Item = ServiceBuilder>,
) -> Vec<Service> {
    let mut running = Vec::new();
    for service in services {
        running.push(service.spawn().await.unwrap());
    }
    let operator = system.operator().await;
    wait_until("each has published its manifest", async || {
        let extent = operator.extent().await;
        extent.is_ok_and(|extent| extent.messages >= running.len() as u64)
    })
    .await;
    running
}

/// Runs `pavane check` on the manifests of a build, and returns what it printed.
fn check(system: &System, build: serde_json::Value, exit_code: i32) -> String {
    let file = system.folder().join("build.json");
    std::fs::write(&file, build.to_string()).unwrap();
    printed(system.pavane(&["check", file.to_str().unwrap()]), exit_code)
}

#[tokio::test(flavor = "multi_thread")]
async fn check_names_what_differs_between_the_teams_copies_of_a_plan() {
    let system = System::on_sqlite();
    let _running =
        spawn_and_announce(&system, TEAMS.map(|name| agreed::service(name, &system))).await;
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

    let mismatches = [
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
    ];
    for (build, problem) in mismatches {
        let problems = check(&system, pavane::manifests(&[build]), 1);
        assert!(problems.contains(problem), "{problems}");
        assert!(problems.contains("problems found: 1"), "{problems}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_names_an_event_that_a_running_step_waits_for_under_another_name() {
    let system = System::on_sqlite();
    let services = [
        waiting::service("trips", &system),
        renamed::service("seats", &system),
        waiting::service("cards", &system),
    ];
    let _running = spawn_and_announce(&system, services).await;
    let problems = printed(system.pavane(&["doctor"]), 1);
    assert!(
        problems.contains("emits seats.kept, and trip.Pay in cards would never hear of it"),
        "{problems}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn check_names_a_step_that_does_not_know_that_the_owner_puts_it_after_another() {
    let system = System::on_sqlite();
    let _running =
        spawn_and_announce(&system, TEAMS.map(|name| parallel::service(name, &system))).await;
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
    let system = System::on_sqlite();
    let services =
        spawn_and_announce(&system, TEAMS.map(|name| waiting::service(name, &system))).await;
    services[2].stop().await.unwrap();
    services[0]
        .start::<waiting::Trip>("open", &waiting::Wanted)
        .await
        .unwrap();
    let mut build = pavane::manifests(&TEAMS.map(|name| waiting::service(name, &system)));
    for name in TEAMS {
        let handler = build[name]["handlers"][0].as_object_mut().unwrap();
        assert!(handler.remove("contract").is_some());
    }
    wait_until("the saga is in the stream", async || {
        check(&system, build.clone(), 0).contains("1 sagas in flight")
    })
    .await;
}
