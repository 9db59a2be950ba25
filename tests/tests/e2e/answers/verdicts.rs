//! A verdict is told only once it is in the journal, and reaches a step that was down.

use super::*;

#[derive(Entity, Serialize, Deserialize)]
#[entity("note")]
struct Note(String);

#[tokio::test(flavor = "multi_thread")]
async fn an_abort_is_not_told_before_it_is_journalled_and_the_call_that_waited_is_never_made()
-> Result<()> {
    let mut system = System::on_sqlite();
    let (service, card) = spawn_card(system.config()).await;
    system.nats[0].kill();
    service.start::<Sale>("s", &Asked).await?;
    let cancellation = service.cancel::<Sale>("s", "no").await;
    assert!(matches!(cancellation, Err(Error::Broker(_))));

    let status = service.status::<Sale>("s").await?;
    assert!(matches!(status, Some(Status::Running)));
    let note = service.get::<Note>("n").await?;
    assert!(note.is_none(), "a read needs only the store");

    system.nats[0].restart()?;
    let cancel = async || service.cancel::<Sale>("s", "no").await.ok();
    let cancellation = eventually("it answers", cancel).await;
    assert_eq!(cancellation, Cancellation::Aborted);

    let status = service.status::<Sale>("s").await?;
    assert!(matches!(status, Some(Status::Decided(Verdict::Aborted(_)))));

    // Outside calls begin in order. So once a later saga has been charged, the first one's call
    // would have been made too.
    service.start::<Sale>("later", &Asked).await?;
    wait_until("the second is charged", async || {
        card.charges.load(Ordering::SeqCst) > 0
    })
    .await;

    service.stop().await?;
    assert_eq!(card.charges.load(Ordering::SeqCst), 1);
    assert_eq!(card.refunds.load(Ordering::SeqCst), 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_that_was_down_while_the_verdict_left_the_stream_is_undone() -> Result<()> {
    let system = System::on_sqlite();
    let mut config = system.config();
    config.outbox_retention = Duration::from_secs(2);
    config.stream_retention = Duration::from_secs(3);
    let stock = async || {
        Service::builder("stock", config.clone())
            .handle(Stock)
            .spawn()
            .await
    };
    let (owner, _) = spawn_card(config.clone()).await;
    let first = stock().await?;
    owner.start::<Sale>("s", &Asked).await?;
    eventually("it is held", async || balance(&first, "held").await).await;

    stop_and_close(first).await;

    let cancellation = owner.cancel::<Sale>("s", "no").await?;
    assert_eq!(cancellation, Cancellation::Aborted);

    let jetstream = system.jetstream().await;
    let stream = jetstream.get_stream("pavane-events").await?;
    let has_verdict = async || {
        stream
            .get_last_raw_message_by_subject("pavane.event.card.pavane.saga.sale.aborted")
            .await
            .is_ok()
    };
    wait_until("the verdict is published", async || has_verdict().await).await;
    wait_until("the verdict has expired", async || !has_verdict().await).await;

    let second = stock().await?;
    eventually("it is released", async || {
        balance(&second, "held").await.filter(|&held| held == 0)
    })
    .await;

    tokio::try_join!(owner.stop(), second.stop())?;
    Ok(())
}
