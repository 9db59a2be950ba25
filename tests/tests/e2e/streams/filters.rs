//! A consumer's filters for sagas under an old plan survive the loss of the consumer.

use super::*;

#[derive(Event, Serialize, Deserialize)]
#[event("loan.wanted")]
struct Wanted;

#[derive(Event, Serialize, Deserialize)]
#[event("loan.opened")]
struct Opened;

#[derive(Event, Serialize, Deserialize)]
#[event("loan.approved")]
struct Approved;

saga! {
    WithApproval(kind = "loan") {
        Open: Wanted => Opened;
        Approve: Opened => Approved;
    }
}

saga! {
    WithoutApproval(kind = "loan") {
        Open: Wanted => Opened;
    }
}

struct OldLoans;

#[pavane::handlers]
impl OldLoans {
    #[step(WithApproval::Open, compensate = none)]
    fn open(&self) -> Outcome<Opened> {
        Ok(Opened)
    }
}

struct NewLoans;

#[pavane::handlers]
impl NewLoans {
    #[step(WithoutApproval::Open, compensate = none)]
    fn open(&self) -> Outcome<Opened> {
        Ok(Opened)
    }
}

struct Approvals;

#[pavane::handlers]
impl Approvals {
    #[step(WithApproval::Approve, compensate = none)]
    fn approve(&self) -> Outcome<Approved> {
        Ok(Approved)
    }
}

async fn wait_for_filter(system: &System, service: &str, subject: &str) {
    wait_until(&format!("the consumer has {subject}"), async || {
        let consumer = event_stream(system).await.consumer_info(service).await;
        consumer.is_ok_and(|consumer| consumer.config.filter_subjects.contains(&subject.into()))
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saga_under_an_old_plan_settles_after_nats_has_lost_its_consumers() -> Result<()> {
    let mut system = System::on_sqlite();
    let loans = Service::builder("loans", system.config())
        .handle(OldLoans)
        .spawn()
        .await?;
    loans.start::<WithApproval>("old", &Wanted).await?;
    loans.stop().await?;
    system.wipe_nats();

    let loans = Service::builder("loans", system.config())
        .handle(NewLoans)
        .spawn()
        .await?;
    wait_for_filter(&system, "loans", "pavane.event.loan.approved").await;

    let _approvals = Service::builder("approvals", system.config())
        .handle(Approvals)
        .spawn()
        .await?;
    wait_until("it settles", async || {
        matches!(
            loans.status::<WithoutApproval>("old").await,
            Ok(Some(Status::Settled(_)))
        )
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_that_only_the_consumer_has_is_taken_into_the_store() -> Result<()> {
    let mut system = System::on_sqlite();
    spawn_ledger(system.config()).await?.stop().await?;
    let events = event_stream(&system).await;
    let mut config: consumer::Config = events.consumer_info("ledger").await?.config;
    config.filter_subjects.push("pavane.event.retired".into());
    events.update_consumer(config).await?;

    let _reader = spawn_ledger(system.config()).await?;
    wait_for_audit(&system, EVENTS, "ledger").await;

    system.wipe_nats();
    wait_for_filter(&system, "ledger", "pavane.event.retired").await;
    Ok(())
}
