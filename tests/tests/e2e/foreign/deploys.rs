//! A deploy that changes a subscription or adds a handler neither skips nor repeats a message.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_new_handler_gets_every_message_from_its_first_deploy_while_old_replicas_run()
-> Result<()> {
    let system = System::on_postgres();
    let bank = Bank::open(&system).await?;
    let old = ledger(system.config()).spawn().await?;
    bank.pay(0..5).await?;
    bank.wait_for_acknowledgements().await;

    let new = ledger(system.config()).handle(Receipts).spawn().await?;
    for cents in 5..60 {
        bank.pay([cents]).await?;
        // The pause spreads the messages over both replicas.
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
    old.stop().await?;
    assert_holds(&new, "booked", 0..60).await;
    assert_holds(&new, "receipted", 5..60).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_identity_counts_nothing_twice() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    let old = ledger(system.config()).spawn().await?;
    wait_for_ledgers_audit(&system).await;

    bank.pay(0..5).await?;
    bank.wait_for_acknowledgements().await;
    old.stop().await?;

    let new = ledger_of(
        system.config(),
        payments("bank.paid", Identity::Field("/id")),
    )
    .spawn()
    .await?;
    bank.pay(5..10).await?;
    wait_for_ledgers_audit(&system).await;
    assert_holds(&new, "booked", 0..10).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_subject_replaces_the_old_one() -> Result<()> {
    // Each case has the old subject, the new one, and the payments that the new one matches.
    let changes: [(&str, &str, &[u32]); 3] = [
        ("bank.>", "bank.eu.paid", &[3]),
        ("bank.eu.refunded", "bank.eu.paid", &[3]),
        ("bank.*.paid", "bank.eu.*", &[2, 3]),
    ];
    for (old, new, expected) in changes {
        let system = System::on_sqlite();
        let bank = Bank::open(&system).await?;
        let spawn =
            |subject| ledger_of(system.config(), payments(subject, Identity::Position)).spawn();
        spawn(old).await?.stop().await?;
        let ledger = spawn(new).await?;
        for (subject, cents) in [
            ("bank.us.paid", 1),
            ("bank.eu.refunded", 2),
            ("bank.eu.paid", 3),
        ] {
            bank.publish(subject, json!({ "cents": cents })).await?;
        }
        bank.wait_for_acknowledgements().await;
        assert_holds(&ledger, "booked", expected.iter().copied()).await;
        let consumer = bank.stream.consumer_info(CONSUMER).await?;
        assert_eq!(consumer.config.filter_subjects, [new]);
    }
    Ok(())
}
