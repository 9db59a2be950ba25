//! A catch-up makes the changes to the user's own tables again, in their order.

use super::*;

#[derive(Event, Serialize, Deserialize)]
#[event("word.said")]
struct WordSaid(String);

/// Writes words into a table of its own, in the order in which they come.
#[derive(Default)]
struct Scribe {
    runs: AtomicU32,
}

#[pavane::handlers]
impl Scribe {
    #[on(replayable)]
    async fn write(&self, word: &WordSaid, db: &mut PgConnection) -> sqlx::Result<()> {
        self.runs.fetch_add(1, Ordering::SeqCst);
        sqlx::query("INSERT INTO public.words (word) VALUES ($1)")
            .bind(&word.0)
            .execute(db)
            .await?;
        Ok(())
    }
}

const WORDS: &str = "CREATE TABLE IF NOT EXISTS public.words (place serial, word text)";

fn words(system: &System) -> String {
    system
        .postgres()
        .sql("SELECT string_agg(word, ' ' ORDER BY place) FROM public.words")
        .unwrap()
}

/// A snapshot cannot bring back the user's own tables, so a catch-up must leave the journal's older
/// rows in place.
#[tokio::test(flavor = "multi_thread")]
async fn a_copy_from_before_one_failover_catches_up_by_itself_after_another() -> Result<()> {
    let mut system = System::new(1, Database::PostgresBehindProxy);
    let till = Service::builder("till", system.config())
        .set_up(WORDS)
        .handle(Till)
        .handle(Scribe::default());
    let till = till.spawn().await?;
    let standbys = [promoted_standby(&mut system), promoted_standby(&mut system)];
    till.emit(&WordSaid("hello".into())).await?;
    wait_until("the word is written", async || words(&system) == "hello").await;

    deposit(&till, "first").await?;

    for (standby, id) in standbys.into_iter().zip(["second", "third"]) {
        system.postgres_mut().fail_over(standby);
        assert!(is_committed(&till, "first").await);
        assert_eq!(words(&system), "hello");
        // A snapshot that the catch-up began would be complete by the end of these deposits.
        for number in 0..5 {
            let id = format!("{id} {number}");
            retry_while_transient(async || {
                till.start::<Deposit>(&id, &DepositAsked)
                    .await?
                    .settled()
                    .await
            })
            .await;
        }
    }
    assert_eq!(coins(&till).await, 11);
    Ok(till.stop().await?)
}

/// A pool that tests its connections replaces the dead ones, so the catch-up sees no error.
#[tokio::test(flavor = "multi_thread")]
async fn a_failover_in_the_middle_of_a_catch_up_keeps_the_order_of_the_changes() -> Result<()> {
    let system = Arc::new(Mutex::new(System::new(1, Database::PostgresBehindProxy)));
    let scribe = Arc::<Scribe>::default();
    let next_standby = Arc::new(Mutex::new(None));
    let hook_system = Arc::downgrade(&system);
    let hook_scribe = scribe.clone();
    let hook_standby = next_standby.clone();
    let pool = PgPoolOptions::new().before_acquire(move |_, _| {
        // The handler's third run is the first of the catch-up.
        let is_catching_up = hook_scribe.runs.load(Ordering::SeqCst) == 3;
        let standby = if is_catching_up {
            hook_standby.lock().take()
        } else {
            None
        };
        let is_connection_usable = standby.is_none();
        if let Some(standby) = standby
            && let Some(system) = hook_system.upgrade()
        {
            system.lock().postgres_mut().fail_over(standby);
        }
        Box::pin(async move { Ok(is_connection_usable) })
    });
    let config = system.lock().config();
    let pool = pool.connect_lazy(config.database_url.as_ref().unwrap())?;
    let till = Service::builder("till", config)
        .pool(pool)
        .set_up(WORDS)
        .handle(Till)
        .handle_shared(scribe);
    let till = till.spawn().await?;
    let first_standby = promoted_standby(&mut system.lock());
    let second_standby = promoted_standby(&mut system.lock());
    *next_standby.lock() = Some(second_standby);
    for word in ["hello", "world"] {
        till.emit(&WordSaid(word.into())).await?;
        wait_until("the word is written", async || {
            words(&system.lock()).ends_with(word)
        })
        .await;
    }
    deposit(&till, "after the words").await?;

    system.lock().postgres_mut().fail_over(first_standby);
    wait_until("the second failover has come", async || {
        next_standby.lock().is_none()
    })
    .await;
    assert!(is_committed(&till, "after the words").await);
    assert_eq!(words(&system.lock()), "hello world");
    Ok(till.stop().await?)
}
