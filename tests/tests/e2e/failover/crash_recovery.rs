//! What a caller was told is committed survives PostgreSQL's crash recovery, even on a server that
//! does not sync by default.

use super::*;

/// Makes a deposit while the server does not sync by default and the journal takes nothing, and
/// then has the server lose what it holds only in memory. The server recovers without a restart.
async fn survives_crash_recovery(
    deposit: impl AsyncFnOnce(&Service) -> Result<()>,
) -> Result<System> {
    let mut system = System::on_postgres();
    refuse_subject(&mut system, "unused");
    let till = spawn_till(system.config()).await?;
    let server = system.postgres_mut();
    server.sql("CREATE TABLE public.receipts (id text)")?;
    server.sql("ALTER SYSTEM SET synchronous_commit = off")?;
    server.sql("SELECT pg_reload_conf()")?;
    wait_until("syncing is off", async || {
        let setting = server.sql("SHOW synchronous_commit");
        setting.is_ok_and(|setting| setting == "off")
    })
    .await;

    let wal_writer = |server: &Postgres| {
        server.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    };
    let first_writer = wal_writer(server)?;
    block_journal(&mut system).await;

    signal("-STOP", &first_writer);
    let deposited = deposit(&till).await;
    signal("-KILL", &first_writer);
    deposited?;
    let server = system.postgres_mut();
    let has_recovered = async || {
        wal_writer(server)
            .ok()
            .filter(|writer| !writer.is_empty() && *writer != first_writer)
    };
    eventually("PostgreSQL has recovered", has_recovered).await;

    refuse_subject(&mut system, "unused");

    assert_eq!(coins(&till).await, 1);
    wait_until("the deposit is settled", async || {
        is_committed(&till, "first").await
    })
    .await;

    till.stop().await?;
    Ok(system)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_outlives_crash_recovery_on_a_server_that_does_not_sync() -> Result<()> {
    survives_crash_recovery(async |till| {
        till.start::<Deposit>("first", &DepositAsked).await?;
        Ok(())
    })
    .await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_callers_transaction_outlives_crash_recovery_on_a_server_that_does_not_sync() -> Result<()>
{
    let mut system = survives_crash_recovery(async |till| {
        let pool = postgres_pool(till);
        let mut transaction: sqlx::PgTransaction = pool.begin().await?;
        transaction
            .execute("INSERT INTO receipts VALUES ('first')")
            .await?;
        till.start::<Deposit>("first", &DepositAsked)
            .within(&mut transaction)
            .await?;
        Ok(transaction.commit().await?)
    })
    .await?;
    assert_eq!(
        system
            .postgres_mut()
            .sql("SELECT id FROM public.receipts")?,
        "first"
    );
    Ok(())
}
