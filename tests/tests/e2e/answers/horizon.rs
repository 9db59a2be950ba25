//! Raising the horizon neither loses inbox records nor lets an old event be handled again.

use super::*;

/// When the horizon is raised, compared with the expiry of a deposit's inbox record.
#[derive(PartialEq)]
enum Raised {
    BeforeExpiry,
    AfterExpiry,
}

/// Books a deposit under a horizon of 3 s, and waits until its inbox record has fallen due. Then it
/// rebuilds the store under a horizon of an hour, and checks that a copy of the deposit is not
/// booked again.
async fn rebuilt_with_a_longer_horizon(raised: Raised) -> Result<()> {
    let system = System::on_sqlite();
    let config = |folder: &str, horizon: u64| {
        let mut config = in_folder(&system, folder);
        config.outbox_retention = Duration::from_secs(2);
        config.horizon = Duration::from_secs(horizon);
        config
    };
    let mut service = bank::spawn(config("first", 3)).await?;
    service.emit(&Deposit(100)).await?;
    eventually("it is booked", async || balance(&service, "deposits").await).await;

    if raised == Raised::BeforeExpiry {
        stop_and_close(service).await;
        service = bank::spawn(config("first", 3600)).await?;
    }
    let pool = sqlite_pool(&service);
    let due_soon = "SELECT count(*) FROM pavane_record WHERE due < (unixepoch() + 60) * 1000000";
    let count = async || {
        sqlx::query_scalar::<_, i64>(due_soon)
            .fetch_one(pool)
            .await
            .ok()
    };
    eventually("the inbox record has fallen due", async || {
        count().await.filter(|&count| count == 0)
    })
    .await;

    stop_and_close(service).await;

    let rebuilt = spawn_with_resume_code(config("second", 3600), bank::spawn).await?;
    let jetstream = system.jetstream().await;
    let stream = jetstream.get_stream("pavane-events").await?;
    let mut copy = stream
        .get_last_raw_message_by_subject("pavane.event.deposited")
        .await?;
    copy.headers.insert("Nats-Msg-Id", "a copy");
    jetstream
        .publish_with_headers(copy.subject, copy.headers, copy.payload)
        .await?
        .await?;
    rebuilt.emit(&Deposit(1)).await?;
    let sum = eventually("the next is booked", async || {
        balance(&rebuilt, "deposits")
            .await
            .filter(|sum| sum % 100 == 1)
    });
    assert_eq!(sum.await, 101);
    Ok(rebuilt.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_horizon_that_is_raised_keeps_the_inbox_records_that_were_about_to_expire() -> Result<()>
{
    rebuilt_with_a_longer_horizon(Raised::BeforeExpiry).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_horizon_that_is_raised_revives_no_forgotten_event() -> Result<()> {
    rebuilt_with_a_longer_horizon(Raised::AfterExpiry).await
}
