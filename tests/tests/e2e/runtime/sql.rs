//! SQL handlers and callers' transactions that are slow or late, or whose store is lost.

use super::*;

#[derive(Event, Serialize, Deserialize)]
#[event("slow")]
struct Slow;

#[derive(Default)]
struct Ledger {
    runs: AtomicU32,
    calls: AtomicU32,
}

#[pavane::handlers]
impl Ledger {
    #[on(replayable)]
    async fn book(&self, ping: &Ping, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO pings VALUES ($1)")
            .bind(&ping.text)
            .execute(db)
            .await?;
        Ok(())
    }

    #[on]
    async fn book_slowly(&self, _: &Slow, db: &mut PgConnection) -> sqlx::Result<()> {
        self.runs.fetch_add(1, Ordering::SeqCst);
        sqlx::query("INSERT INTO pings SELECT 'slow' FROM pg_sleep(25)")
            .execute(db)
            .await?;
        Ok(())
    }

    #[on(name = "call")]
    async fn call(&self, _: &Ping) {
        self.calls.fetch_add(1, Ordering::SeqCst);
    }
}

async fn spawn_ledger(config: Config, ledger: &Arc<Ledger>) -> Result<Service, Error> {
    Service::builder("ledger", config)
        .set_up("CREATE TABLE IF NOT EXISTS pings (text text)")
        .handle_shared(ledger.clone())
        .spawn()
        .await
}

async fn wait_until_booked(system: &System, expected: &str) {
    let texts = async || {
        system
            .postgres
            .as_ref()?
            .sql("SELECT string_agg(text, ',' ORDER BY text) FROM ledger.pings")
            .ok()
            .filter(|texts| texts == expected)
    };
    eventually(&format!("{expected} are booked"), texts).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_three_times_slower_than_the_ack_wait_runs_once_on_two_replicas() -> Result<()> {
    let system = System::on_postgres();
    let handlers = Arc::default();
    let (first, second) = tokio::try_join!(
        spawn_ledger(system.config(), &handlers),
        spawn_ledger(system.config(), &handlers)
    )?;
    for _ in 0..5 {
        tokio::try_join!(
            first.emit(&Slow).into_future(),
            second.emit(&Slow).into_future()
        )?;
    }
    wait_until_booked(&system, &["slow"; 10].join(",")).await;

    let consumer = system
        .jetstream()
        .await
        .get_stream("pavane-events")
        .await?
        .consumer_info("ledger")
        .await?;
    assert_eq!(handlers.runs.load(Ordering::SeqCst), 10);
    assert_eq!(consumer.delivered.consumer_sequence, 10);

    tokio::try_join!(first.stop(), second.stop())?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_that_commits_late_is_published() -> Result<()> {
    let system = System::on_postgres();
    let service = spawn_ledger(system.config(), &Arc::default()).await?;
    let pool = postgres_pool(&service);
    let mut late = pool.begin().await?;
    service.emit(&ping("a")).within(&mut late).await?;
    service.emit(&ping("b")).await?;
    wait_until_booked(&system, "b").await;

    late.commit().await?;
    wait_until_booked(&system, "a,b").await;
    Ok(service.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn replayable_sql_is_redone_finished_calls_are_not_and_the_rest_needs_a_person() -> Result<()>
{
    let system = System::on_postgres();
    let handlers = Arc::<Ledger>::default();
    let lose_store = async |service: Service| {
        service.stop().await.unwrap();
        system.postgres().sql("DROP SCHEMA ledger CASCADE").unwrap();
    };
    let service = spawn_ledger(system.config(), &handlers).await?;
    service.emit(&ping("a")).await?;
    wait_until_booked(&system, "a").await;

    lose_store(service).await;

    let service = spawn_with_resume_code(system.config(), async |config| {
        spawn_ledger(config, &handlers).await
    })
    .await?;
    let pool = postgres_pool(&service);
    let mut transaction = pool.begin().await?;
    service.emit(&ping("b")).within(&mut transaction).await?;
    transaction.commit().await?;
    wait_until_booked(&system, "a,b").await;

    lose_store(service).await;
    assert_eq!(handlers.calls.load(Ordering::SeqCst), 2);

    let refusal = spawn_ledger(system.config(), &handlers)
        .await
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains(
            "are not `replayable`, or this build lacks their SQL: a caller's transaction"
        ),
        "{refusal}"
    );

    let service = spawn_with_resume_code(system.config(), async |config| {
        spawn_ledger(config, &handlers).await
    })
    .await?;
    wait_until_booked(&system, "a,b").await;
    Ok(service.stop().await?)
}
