//! Processes and servers that die under load.

use pavane::prelude::*;
use pavane_dev::Process;
use pavane_tests::books::{self, Load};
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::{eventually, http};

#[tokio::test(flavor = "multi_thread")]
async fn with_thousands_in_flight_no_kill_loses_or_doubles_anything() {
    let mut shop = System::new(1, false);
    shop.add(CHECKOUT).await;
    books::seed(&shop).await;

    // Starts need only the store, so orders pile up while NATS is down.
    shop.nats[0].kill();
    let load = Load::start(&shop, usize::MAX, 32, 0.0);
    load.advance(2000).await;
    assert_eq!(
        http::get(&shop.url("orders", "/healthz")).await.1["orders"]["connected"],
        false
    );
    shop.nats[0].restart().unwrap();
    for at in 0..4 {
        load.advance(100).await;
        shop.launch(at);
    }
    load.advance(100).await;
    shop.nats[0].restart().unwrap();
    load.advance(100).await;
    let orders = load.end_at(0).await;
    books::check(&shop, orders).await;
    assert!(shop.process(0).stop().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn two_processes_share_one_sqlite_file() {
    let mut shop = System::new(1, false);
    shop.add([CHECKOUT.join(",").as_str(); 2]).await;
    books::seed(&shop).await;
    books::check(&shop, Load::start(&shop, 1000, 32, 30.0).end_at(1000).await).await;
    assert!(!(shop.log(0) + &shop.log(1)).contains("locked"));
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_on_postgres_and_a_cluster_keep_exact_books_through_each_fault() {
    pavane_tests::chaos::run(600, 7, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_table_empties_again_once_its_rows_are_old() {
    let mut shop = System::new(1, true);
    let short = [("PAVANE_OUTBOX_RETENTION", "2s"), ("PAVANE_HORIZON", "15s")];
    shop.environment
        .extend(short.map(|(name, value)| (name.into(), value.into())));
    shop.add([CHECKOUT.join(",").as_str(); 3]).await;
    books::seed(&shop).await;
    books::check(&shop, Load::start(&shop, 300, 16, 30.0).end_at(300).await).await;
    for service in CHECKOUT {
        let count = format!(
            "SELECT (SELECT count(*) FROM {service}.pavane_record WHERE get_byte(key, 0) <> ascii('e')) + (SELECT count(*) FROM {service}.pavane_log)"
        );
        eventually(&format!("{service} is pruned"), async || {
            (shop
                .postgres
                .as_ref()?
                .sql(&count)
                .ok()?
                .parse::<u32>()
                .ok()?
                < 15)
                .then_some(())
        })
        .await;
    }
    assert!((0..3).all(|at| !shop.log(at).contains("an attempt failed")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collector_that_never_answers_holds_nothing_up() {
    let (mut shop, silent) = (
        System::new(1, false),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    shop.environment.push((
        "OTEL_EXPORTER_OTLP_ENDPOINT".into(),
        format!("http://{}", silent.local_addr().unwrap()),
    ));
    shop.add([CHECKOUT.join(",").as_str()]).await;
    books::seed(&shop).await;
    // Their spans are more than the exporter's queue holds.
    books::check(&shop, Load::start(&shop, 600, 32, 30.0).end_at(600).await).await;
    assert!(shop.process(0).stop().success());
}

#[derive(Event, Serialize, Deserialize)]
#[event("dose")]
struct Dose {}

#[derive(Event, Serialize, Deserialize)]
#[event("poison")]
struct Poison {}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("doses")]
struct Doses(u32);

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
        patient
            .get::<Doses>("all")
            .await
            .ok()?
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
        "crashes::an_event_that_kills_its_process_is_parked_and_the_events_around_it_are_handled";
    if std::env::var_os("PAVANE_TEST_PATIENT").is_some() {
        return be_the_patient().await;
    }
    let system = System::new(1, false);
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
    assert!(
        status.success() && (1..=6).contains(&deaths),
        "{status} after {deaths} deaths:\n{log}"
    );
    Ok(doctor.stop().await?)
}
