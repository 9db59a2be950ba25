//! A consumer, a stream or a store is lost, and each message still counts once or is reported.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_consumer_goes_on_from_where_the_store_had_got_to() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    let first = ledger(system.config()).spawn().await?;
    bank.pay(0..5).await?;
    wait_for_ledgers_audit(&system).await;

    first.stop().await?;
    bank.stream.delete_consumer(CONSUMER).await?;
    bank.pay(5..10).await?;

    // A consumer that started over would give the new handler all of history.
    let second = ledger(system.config()).handle(Receipts).spawn().await?;
    assert_holds(&second, "booked", 0..10).await;

    bank.stream.delete_consumer(CONSUMER).await?;
    bank.pay(10..15).await?;
    assert_holds(&second, "booked", 0..15).await;
    assert_holds(&second, "receipted", 5..15).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_made_again_is_read_from_its_new_beginning() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    let first = ledger(system.config()).spawn().await?;
    bank.pay(0..5).await?;
    wait_for_ledgers_audit(&system).await;

    first.stop().await?;
    bank.jetstream.delete_stream("bank").await?;
    Bank::open(&system).await?.pay(5..15).await?;
    assert_holds(&ledger(system.config()).spawn().await?, "booked", 0..15).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_made_after_the_start_is_read_whole() -> Result<()> {
    let system = System::on_sqlite();
    let ledger = ledger(system.config()).spawn().await?;
    Bank::open(&system).await?.pay(0..5).await?;
    assert_holds(&ledger, "booked", 0..5).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_leave_the_stream_unread_are_reported() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    let first = ledger(system.config()).spawn().await?;
    wait_for_ledgers_audit(&system).await;

    first.stop().await?;
    bank.pay(0..5).await?;
    bank.stream.purge().await?;

    let second = ledger(system.config()).spawn().await?;
    let notice = first_parked_error(&second).await;
    assert!(
        notice.contains("messages 1 to 5 left the stream of `foreign:bank:paid`"),
        "{notice}"
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_that_has_no_journal_reads_again_what_it_lacks() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    let mut config = system.config();
    config.journal = false;
    let store = system.folder().join("ledger");
    let backup = system.folder().join("backup");

    // The first round ends with a backup, and the second with putting that backup in place.
    for (amounts, from, to) in [(0..5, &store, &backup), (5..10, &backup, &store)] {
        let running = ledger(config.clone()).spawn().await?;
        bank.pay(amounts).await?;
        bank.wait_for_acknowledgements().await;
        running.stop().await?;
        drop(running);
        copy_folder(from, to);
    }
    assert_holds(&resumed_ledger(config).await?, "booked", 0..10).await;
    Ok(())
}

#[test]
fn commits_that_never_reached_the_journal_are_made_again_in_a_rebuilt_store() -> Result<()> {
    let system = System::on_sqlite();
    let test = tokio::runtime::Runtime::new()?;
    let bank = test.block_on(Bank::open(&system))?;
    let limit_journal = async |max_messages: i64| -> Result<()> {
        let mut config = bank
            .jetstream
            .get_stream("pavane-journal-ledger")
            .await?
            .cached_info()
            .config
            .clone();
        config.max_messages = max_messages;
        config.discard = jetstream::stream::DiscardPolicy::New;
        bank.jetstream.update_stream(config).await?;
        Ok(())
    };

    // The ledger gets a runtime of its own, so that it can be stopped as abruptly as a machine that
    // dies.
    let machine = tokio::runtime::Runtime::new()?;
    let doomed = machine.block_on(ledger(system.config()).spawn())?;
    test.block_on(async {
        bank.pay(0..5).await?;
        wait_for_ledgers_audit(&system).await;
        let journal = bank.jetstream.get_stream("pavane-journal-ledger").await?;
        limit_journal(journal.cached_info().state.messages.try_into()?).await?;
        bank.pay(5..50).await?;
        assert_holds(&doomed, "booked", 0..50).await;
        Result::<()>::Ok(())
    })?;
    machine.shutdown_timeout(Duration::from_secs(5));
    test.block_on(async move { drop(doomed) });

    test.block_on(async {
        limit_journal(-1).await?;
        let mut config = system.config();
        config.data = system.folder().join("new-machine");
        assert_holds(&resumed_ledger(config).await?, "booked", 0..50).await;
        Ok(())
    })
}
