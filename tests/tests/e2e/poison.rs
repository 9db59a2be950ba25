//! An event whose handler kills the whole process is parked, and does not stop the service for
//! good.

use pavane::prelude::*;
use pavane_dev::Process;
use pavane_tests::eventually;
use pavane_tests::system::System;

#[derive(Event, Serialize, Deserialize)]
#[event("dose")]
struct Dose {}

#[derive(Event, Serialize, Deserialize)]
#[event("poison")]
struct Poison {}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("doses")]
struct Doses(u32);

/// The exit code with which the handler ends its process.
const KILLED: i32 = 86;
const HARMLESS_DOSES: u32 = 2;

struct Patient;

#[pavane::handlers]
impl Patient {
    #[on(attempts = 1)]
    fn die(&self, _: &Poison) {
        std::process::exit(KILLED);
    }

    #[on]
    fn take(&self, _: &Dose, #[key("all")] taken: &mut One<Doses>) {
        taken.or_default().0 += 1;
    }
}

/// Runs in a process of its own, until the deadly event is parked and the others are handled.
async fn be_the_patient() -> Result<()> {
    let patient = Service::from_env("patient")?
        .handle(Patient)
        .spawn()
        .await?;
    let parked = eventually("the deadly event is parked", async || {
        patient.parked(9).await.ok()?.pop()
    })
    .await;
    assert_eq!(parked.events[0].name, "poison");

    let taken = eventually("the other events are handled", async || {
        let taken = patient.get::<Doses>("all").await.ok()?;
        taken
            .map(|taken| taken.value.0)
            .filter(|&taken| taken >= HARMLESS_DOSES)
    });
    assert_eq!(taken.await, HARMLESS_DOSES);
    assert_eq!(patient.parked(9).await?.len(), 1);
    Ok(patient.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_that_kills_its_process_is_parked_and_the_events_around_it_are_handled()
-> Result<()> {
    const THIS_TEST: &str =
        "poison::an_event_that_kills_its_process_is_parked_and_the_events_around_it_are_handled";

    // The test runs itself again as a child process, since its handler must be able to end that
    // process.
    if std::env::var_os("PAVANE_TEST_PATIENT").is_some() {
        return be_the_patient().await;
    }
    let system = System::on_sqlite();
    Service::builder("patient", system.config())
        .handle(Patient)
        .spawn()
        .await?
        .stop()
        .await?;
    let doctor = Service::builder("doctor", system.config()).spawn().await?;
    doctor.emit(&Dose {}).await?;
    doctor.emit(&Poison {}).await?;
    doctor.emit(&Dose {}).await?;

    let mut command = std::process::Command::new(std::env::current_exe()?);
    command
        .args(["--exact", THIS_TEST])
        .env_clear()
        .env("PAVANE_TEST_PATIENT", "1");
    command
        .env("NATS_URL", system.nats_url())
        .env("PAVANE_DATA", system.folder());
    let mut deaths = 0;
    let (status, log) = eventually("the process outlives the event", async || {
        let mut patient =
            Process::start(&mut command, &system.folder().join("patient.log")).unwrap();
        let status = eventually("the process ends", async || patient.exited()).await;
        if status.code() == Some(KILLED) {
            deaths += 1;
            return None;
        }
        Some((status, patient.log_tail()))
    })
    .await;
    assert!(status.success(), "{status} after {deaths} deaths:\n{log}");
    assert!(
        (1..=6).contains(&deaths),
        "{status} after {deaths} deaths:\n{log}"
    );
    Ok(doctor.stop().await?)
}
