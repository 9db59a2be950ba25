//! A stream that deletes each message once it is acknowledged is read safely, or refused.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_work_queue_is_refused_if_it_would_lose_messages_or_give_none() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::with_retention(&system, RetentionPolicy::WorkQueue).await?;
    bank.publish("bank.paid", cloud_event("1", "refunded", 1))
        .await?;
    let of_one_type = payments("bank.paid", Identity::CloudEvent).only_type("paid");
    let from_now = Foreign::new::<Paid>("bank", "bank.paid", Identity::CloudEvent, ReadFrom::Now);
    for (foreign, cause) in [
        (of_one_type, "`only_type` would delete"),
        (from_now, "only with `ReadFrom::Beginning`"),
    ] {
        let refusal = ledger_of(system.config(), foreign)
            .spawn()
            .await
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(bank.stream.get_info().await?.state.messages, 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unsuitable_work_queue_that_is_made_after_the_start_stops_the_service() -> Result<()> {
    let system = System::on_sqlite();
    let from_now = Foreign::new::<Paid>("bank", "bank.paid", Identity::Position, ReadFrom::Now);
    let ledger = ledger_of(system.config(), from_now).spawn().await?;
    Bank::with_retention(&system, RetentionPolicy::WorkQueue).await?;
    let refusal = tokio::time::timeout(Duration::from_secs(60), ledger.stopped())
        .await?
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("is a work queue"), "{refusal}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_work_queue_is_read_whole_even_if_its_consumer_is_deleted() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::with_retention(&system, RetentionPolicy::WorkQueue).await?;
    bank.pay(0..5).await?;
    let ledger = ledger(system.config()).spawn().await?;
    bank.wait_for_acknowledgements().await;
    bank.stream.delete_consumer(CONSUMER).await?;
    bank.pay(5..10).await?;
    assert_holds(&ledger, "booked", 0..10).await;
    Ok(())
}
