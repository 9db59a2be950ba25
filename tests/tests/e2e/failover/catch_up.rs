//! A store that has gone back is compared with its journal before it is used, and catches up.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn events_that_reached_neither_the_standby_nor_the_journal_are_handled_again() -> Result<()> {
    let mut system = System::new(1, Database::PostgresBehindProxy);
    refuse_subject(&mut system, "unused");
    let mut on_sqlite = system.config();
    on_sqlite.database_url = None;
    let till = spawn_till(system.config()).await?;
    let slot = Service::builder("slot", on_sqlite).spawn().await?;
    let standby = promoted_standby(&mut system);
    block_journal(&mut system).await;
    for _ in 0..20 {
        slot.emit(&CoinDropped).await?;
    }
    wait_until("the primary has counted them", async || {
        coins(&till).await == 20
    })
    .await;

    system.postgres_mut().fail_over(standby);
    refuse_subject(&mut system, "unused");
    let jetstream = system.jetstream().await;
    let events = jetstream.get_stream("pavane-events").await?;
    wait_until("every event is acknowledged", async || {
        let consumer = events.consumer_info("till").await;
        consumer.is_ok_and(|consumer| consumer.num_pending == 0 && consumer.num_ack_pending == 0)
    })
    .await;
    assert_eq!(coins(&till).await, 20);

    tokio::try_join!(till.stop(), slot.stop())?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_read_from_a_store_that_has_gone_back() -> Result<()> {
    let mut system = System::new(1, Database::PostgresBehindProxy);
    let till = spawn_till(system.config()).await?;
    let standby = promoted_standby(&mut system);
    deposit(&till, "lost by the standby").await?;

    // Without NATS the store cannot catch up, so it stays in the past for as long as the readers
    // try.
    system.nats[0].process().unwrap().freeze();
    system.postgres_mut().fail_over(standby);
    let thaw = async {
        wait_until("a read has waited in vain", async || {
            let Err(error) = till.get::<Coins>("all").await else {
                panic!("it answered from the past");
            };
            error.to_string().contains("being compared")
        })
        .await;
        system.nats[0].process().unwrap().thaw();
    };
    let listed = retry_while_transient(async || till.list::<Coins>(None, 10).await);
    let (coins, is_committed, listed, ()) = tokio::join!(
        coins(&till),
        is_committed(&till, "lost by the standby"),
        listed,
        thaw
    );
    assert_eq!(coins, 1);
    assert!(is_committed);
    assert_eq!(listed.len(), 1);
    Ok(till.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_at_a_new_address_asks_first_then_catches_up_and_the_old_address_is_refused()
-> Result<()> {
    let mut system = System::on_postgres();
    let original = spawn_till(system.config()).await?;
    deposit(&original, "copied").await?;
    let standby = promoted_standby(&mut system);
    deposit(&original, "not copied").await?;
    original.stop().await?;

    let mut moved = system.config();
    moved.database_url = Some(standby.url());
    let moved = spawn_with_resume_code(moved, spawn_till).await?;
    assert_eq!(coins(&moved).await, 2);
    assert!(is_committed(&moved, "not copied").await);

    deposit(&moved, "after the move").await?;

    let refusal = spawn_till(system.config()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("already running on another store"),
        "{refusal}"
    );
    assert_eq!(coins(&moved).await, 3);

    moved.stop().await?;
    let refusal = spawn_till(system.config()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("has been replaced by another"),
        "{refusal}"
    );
    Ok(())
}
