//! Events that the stream loses are put back, or else their loss is reported.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn events_that_are_purged_unread_are_put_back_each_time() -> Result<()> {
    let system = System::on_sqlite();
    let bank = spawn_bank(system.config()).await?;
    let reader = spawn_ledger(system.config()).await?;
    deposit(&system, &bank, "read").await?;
    assert_booked(&reader, &["read"]).await;

    reader.stop().await?;
    deposit(&system, &bank, "unread").await?;

    // The server still remembers the ids of the originals, and the second time those of the copies
    // too.
    let events = event_stream(&system).await;
    for _ in 0..2 {
        events.purge().await?;
        eventually("they are back", async || {
            events
                .get_last_raw_message_by_subject("*.*.deposited")
                .await
                .ok()
        })
        .await;
    }
    assert_booked(&spawn_ledger(system.config()).await?, &["read", "unread"]).await;
    Ok(())
}

/// Stops NATS, changes one bit of the stored message that holds `text`, and starts NATS again.
fn damage(system: &mut System, text: &str) -> Result<()> {
    let nats = &mut system.nats[0];
    nats.stop();
    let block = nats.data().join(format!("$G/streams/{EVENTS}/msgs/1.blk"));
    let mut bytes = std::fs::read(&block)?;
    let place = bytes
        .windows(text.len())
        .position(|window| window == text.as_bytes())
        .unwrap();
    bytes[place] ^= 1;
    std::fs::write(&block, bytes)?;
    nats.restart().unwrap();
    Ok(())
}

/// Books one deposit, stops the ledger, and makes three more. Returns the bank.
async fn make_unread_deposits(system: &System, config: &Config) -> Result<Service> {
    let bank = spawn_bank(config.clone()).await?;
    let reader = spawn_ledger(config.clone()).await?;
    deposit(system, &bank, "a").await?;
    assert_booked(&reader, &["a"]).await;
    wait_for_audit(system, EVENTS, "ledger").await;

    reader.stop().await?;
    for note in ["b", "c, which is hit", "d"] {
        deposit(system, &bank, note).await?;
    }
    wait_for_audit(system, EVENTS, "bank").await;
    Ok(bank)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unread_event_that_is_damaged_on_disk_is_put_back() -> Result<()> {
    let mut system = System::on_sqlite();
    let _bank = make_unread_deposits(&system, &system.config()).await?;
    damage(&mut system, "which is hit")?;
    let reader = spawn_ledger(system.config()).await?;
    assert_booked(&reader, &["a", "b", "c, which is hit", "d"]).await;
    assert!(reader.parked(1).await?.is_empty());
    Ok(())
}

fn with_short_outbox(system: &System) -> Config {
    let mut config = system.config();
    config.outbox_retention = SHORT_OUTBOX;
    config
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_event_that_is_older_than_the_outbox_is_reported() -> Result<()> {
    let mut system = System::on_sqlite();
    let config = with_short_outbox(&system);
    make_unread_deposits(&system, &config).await?.stop().await?;
    damage(&mut system, "which is hit")?;
    tokio::time::sleep(SHORT_OUTBOX).await;
    let notice = first_parked_error(&spawn_ledger(config).await?).await;
    assert!(notice.contains("are damaged or deleted"), "{notice}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_was_down_for_longer_than_the_outbox_is_told_of_a_wipe() -> Result<()> {
    let mut system = System::on_sqlite();
    let config = with_short_outbox(&system);
    let bank = make_unread_deposits(&system, &config).await?;
    tokio::time::sleep(SHORT_OUTBOX).await;
    system.wipe_nats();
    let notice = first_parked_error(&spawn_ledger(config.clone()).await?).await;
    assert!(
        notice.contains("too old for their senders' outboxes"),
        "{notice}"
    );

    // The bank had kept up all along.
    deposit(&system, &bank, "e").await?;
    wait_for_audit(&system, EVENTS, "bank").await;
    assert!(bank.parked(1).await?.is_empty());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_with_a_size_limit_is_refused_unless_it_discards_new_messages() -> Result<()> {
    let system = System::on_sqlite();
    system.operator().await.prepare().await?;
    for (max_bytes, max_messages) in [(1 << 20, -1), (-1, 1000)] {
        change_stream(&system, |config| {
            config.max_bytes = max_bytes;
            config.max_messages = max_messages;
        })
        .await?;
        let refusal = spawn_ledger(system.config()).await.unwrap_err().to_string();
        assert!(refusal.contains("set its `discard` to `new`"), "{refusal}");
    }

    change_stream(&system, |config| config.discard = DiscardPolicy::New).await?;
    let reader = spawn_ledger(system.config()).await?;
    deposit(&system, &reader, "fits").await?;
    assert_booked(&reader, &["fits"]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn events_that_a_new_limit_evicts_are_not_put_back() -> Result<()> {
    let system = System::on_sqlite();
    let bank = spawn_bank(system.config()).await?;
    for note in ["a", "b", "c", "d"] {
        deposit(&system, &bank, note).await?;
    }
    wait_for_audit(&system, EVENTS, "bank").await;

    let last = system.operator().await.extent().await?.last;
    change_stream(&system, |config| config.max_messages = 2).await?;
    wait_for_audit(&system, EVENTS, "bank").await;

    let extent = system.operator().await.extent().await?;
    assert_eq!(extent.first, last - 1);
    assert_eq!(extent.last, last);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_auditor_whose_position_has_gone_back_reads_on_from_the_stored_one() -> Result<()> {
    /// The entities, the inbox and the auditor's own records.
    const GOES_BACK: &str =
        "(get_byte(key, 0) IN (ascii('e'), ascii('i')) OR substring(key for 6) = 'laudit')";
    let system = System::on_postgres();
    let bank = spawn_bank(system.config()).await?;
    let reader = spawn_ledger(system.config()).await?;
    deposit(&system, &bank, "a").await?;
    assert_booked(&reader, &["a"]).await;
    wait_for_audit(&system, EVENTS, "ledger").await;

    let mut database = PgConnection::connect(&system.config().database_url.unwrap()).await?;
    let back_up =
        format!("CREATE TABLE backup AS SELECT * FROM ledger.pavane_record WHERE {GOES_BACK}");
    sqlx::raw_sql(sqlx::AssertSqlSafe(back_up))
        .execute(&mut database)
        .await?;

    deposit(&system, &bank, "b").await?;
    assert_booked(&reader, &["a", "b"]).await;
    wait_for_audit(&system, EVENTS, "ledger").await;

    let restore = format!(
        "LOCK ledger.pavane_record; DELETE FROM ledger.pavane_record WHERE {GOES_BACK}; \
         INSERT INTO ledger.pavane_record SELECT * FROM backup"
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(restore))
        .execute(&mut database)
        .await?;

    deposit(&system, &bank, "c").await?;
    assert_booked(&reader, &["a", "b", "c"]).await;
    Ok(())
}
