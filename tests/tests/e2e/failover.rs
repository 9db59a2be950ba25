//! A database that goes back in time catches up, and loses no event.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use pavane::prelude::*;
use pavane::sqlx::postgres::PgPoolOptions;
use pavane::sqlx::{self, Executor, PgConnection};
use pavane::{Config, Error, Pool, Status, Verdict};
use pavane_dev::{Nats, Postgres, free_port};
use pavane_tests::books::{self, Load};
use pavane_tests::chaos::{Chaos, Fault};
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::{eventually, with_consent};

#[derive(Event, Serialize, Deserialize)]
#[event("coin.dropped")]
struct CoinDropped;

#[derive(Event, Serialize, Deserialize)]
#[event("deposit.asked")]
struct DepositAsked;

#[derive(Event, Serialize, Deserialize)]
#[event("deposit.booked")]
struct DepositBooked;

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("coins")]
struct Coins(u32);

saga! { Deposit { Book: DepositAsked => DepositBooked, pivot; } }

struct Till;

#[pavane::handlers]
impl Till {
    #[on]
    fn count(&self, _coin: &CoinDropped, #[key("all")] coins: &mut One<Coins>) {
        coins.or_default().0 += 1;
    }

    #[step(Deposit::Book, compensate = none)]
    fn book(
        &self,
        _asked: &DepositAsked,
        #[key("all")] coins: &mut One<Coins>,
    ) -> Outcome<DepositBooked> {
        coins.or_default().0 += 1;
        Ok(DepositBooked)
    }
}

async fn till(config: Config) -> Result<Service, Error> {
    Service::builder("till", config).handle(Till).spawn().await
}

async fn deposit(till: &Service, id: &str) -> Result<()> {
    assert!(matches!(
        till.start::<Deposit>(id, &DepositAsked)
            .await?
            .settled()
            .await?,
        Verdict::Committed
    ));
    Ok(())
}

/// The first answer that is not "try again".
async fn answer<T>(ask: impl AsyncFn() -> Result<T, Error>) -> T {
    let attempt = async || {
        ask()
            .await
            .inspect_err(|error| assert!(error.is_transient(), "{error}"))
            .ok()
    };
    eventually("it answers", attempt).await
}

async fn coins(till: &Service) -> u32 {
    answer(async || till.get::<Coins>("all").await)
        .await
        .map_or(0, |coins| coins.value.0)
}

async fn is_committed(till: &Service, id: &str) -> bool {
    matches!(
        answer(async || till.status::<Deposit>(id).await).await,
        Some(Status::Settled(Verdict::Committed))
    )
}

fn signal(name: &str, process: &str) {
    assert!(
        Command::new("kill")
            .args([name, process])
            .status()
            .unwrap()
            .success()
    );
}

fn database(system: &mut System) -> &mut Postgres {
    system.postgres.as_mut().unwrap()
}

fn system_with_movable_database() -> System {
    let mut system = System::new(1, false);
    system.postgres = Some(Postgres::start_with_movable_address().unwrap());
    system
}

/// A standby that has nothing of what is committed from now on.
fn promoted_standby(system: &mut System) -> Postgres {
    let standby = database(system).standby().unwrap();
    standby.promote().unwrap();
    standby
}

/// Puts a NATS server in place that refuses messages on this subject. One that is already in place reloads its rules.
fn refuse_subject(system: &mut System, subject: &str) {
    let file = system.folder().join("refusing.conf");
    let is_in_place = file.exists();
    let user = format!(
        "{{ user: till, password: till, permissions: {{ publish: {{ deny: [{subject:?}] }} }} }}"
    );
    let rules = format!(
        "jetstream {{ store_dir: $NATS_DATA }}\nno_auth_user: till\nauthorization {{ users: [{user}] }}"
    );
    std::fs::write(&file, rules).unwrap();
    if is_in_place {
        signal("-HUP", &system.nats[0].process().unwrap().id().to_string());
    } else {
        let server = Nats::new(&system.folder().join("refusing"), free_port().unwrap());
        system.nats[0] = server
            .with(["-c".into(), file.display().to_string()])
            .started()
            .unwrap();
    }
}

/// Waits until no commit of the till can reach its journal.
async fn block_journal(system: &mut System) {
    refuse_subject(system, "pavane.journal.till");
    let log = system.folder().join("refusing/nats.log");
    let has_reloaded = async || {
        std::fs::read_to_string(&log)
            .ok()?
            .contains("Reloaded server configuration")
            .then_some(())
    };
    eventually("NATS has reloaded its rules", has_reloaded).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn quick_failovers_under_load_leave_exact_books() {
    Chaos {
        sagas: 300,
        faults: 3,
        seed: 1,
        only: vec![Fault::Failover],
        other_shop: None,
    }
    .run()
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_deploy_under_load_leaves_exact_books() {
    Chaos {
        sagas: 100,
        faults: 1,
        seed: 1,
        only: vec![Fault::Deploy],
        other_shop: None,
    }
    .run()
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn events_that_reached_neither_the_standby_nor_the_journal_are_handled_again() -> Result<()> {
    let mut system = system_with_movable_database();
    refuse_subject(&mut system, "unused");
    let mut on_sqlite = system.config();
    on_sqlite.database_url = None;
    let (till, slot) = (
        till(system.config()).await?,
        Service::builder("slot", on_sqlite).spawn().await?,
    );
    let standby = promoted_standby(&mut system);
    block_journal(&mut system).await;
    for _ in 0..20 {
        slot.emit(&CoinDropped).await?;
    }
    eventually("the primary has counted them", async || {
        (coins(&till).await == 20).then_some(())
    })
    .await;

    database(&mut system).fail_over(standby);
    refuse_subject(&mut system, "unused");
    let jetstream = async_nats::jetstream::new(async_nats::connect(system.nats_url()).await?);
    let events = jetstream.get_stream("pavane-events").await?;
    let is_idle = async || {
        let consumer = events.consumer_info("till").await.ok()?;
        (consumer.num_pending == 0 && consumer.num_ack_pending == 0).then_some(())
    };
    eventually("every event is acknowledged", is_idle).await;
    assert_eq!(coins(&till).await, 20);
    Ok(tokio::try_join!(till.stop(), slot.stop()).map(drop)?)
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_read_from_a_store_that_has_gone_back() -> Result<()> {
    let mut system = system_with_movable_database();
    let till = till(system.config()).await?;
    let standby = promoted_standby(&mut system);
    deposit(&till, "lost by the standby").await?;

    // Without NATS the store cannot catch up, so it stays in the past for as long as the readers try.
    system.nats[0].process().unwrap().freeze();
    database(&mut system).fail_over(standby);
    let thaw = async {
        let is_refused = async || {
            let error = till
                .get::<Coins>("all")
                .await
                .map(drop)
                .expect_err("it answered from the past");
            error.to_string().contains("being compared").then_some(())
        };
        eventually("a read has waited in vain", is_refused).await;
        system.nats[0].process().unwrap().thaw();
    };
    let listed = answer(async || till.list::<Coins>(None, 10).await);
    let (coins, is_committed, listed, ()) = tokio::join!(
        coins(&till),
        is_committed(&till, "lost by the standby"),
        listed,
        thaw
    );
    assert_eq!((coins, is_committed, listed.len()), (1, true, 1));
    Ok(till.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_at_a_new_address_asks_first_then_catches_up_and_the_old_address_is_refused()
-> Result<()> {
    let mut system = System::new(1, true);
    let original = till(system.config()).await?;
    deposit(&original, "copied").await?;
    let standby = promoted_standby(&mut system);
    deposit(&original, "not copied").await?;
    original.stop().await?;

    let mut moved = system.config();
    moved.database_url = Some(standby.url());
    let moved = with_consent(moved, till).await?;
    assert_eq!(
        (
            coins(&moved).await,
            is_committed(&moved, "not copied").await
        ),
        (2, true)
    );
    deposit(&moved, "after the move").await?;

    let refusal = till(system.config()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("already running on another store"),
        "{refusal}"
    );
    assert_eq!(coins(&moved).await, 3);
    moved.stop().await?;
    let refusal = till(system.config()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("has been replaced by another"),
        "{refusal}"
    );
    Ok(())
}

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
            .await
            .map(drop)
    }
}

const WORDS: &str = "CREATE TABLE IF NOT EXISTS public.words (place serial, word text)";

fn words(system: &System) -> String {
    system
        .postgres
        .as_ref()
        .unwrap()
        .sql("SELECT string_agg(word, ' ' ORDER BY place) FROM public.words")
        .unwrap()
}

/// A snapshot cannot bring back the user's own tables, so a catch-up must leave the journal's older rows in place.
#[tokio::test(flavor = "multi_thread")]
async fn a_copy_from_before_one_failover_catches_up_by_itself_after_another() -> Result<()> {
    let mut system = system_with_movable_database();
    let till = Service::builder("till", system.config())
        .set_up(WORDS)
        .handle(Till)
        .handle(Scribe::default());
    let till = till.spawn().await?;
    let standbys = [promoted_standby(&mut system), promoted_standby(&mut system)];
    till.emit(&WordSaid("hello".into())).await?;
    eventually("the word is written", async || {
        (words(&system) == "hello").then_some(())
    })
    .await;
    deposit(&till, "first").await?;

    for (standby, id) in standbys.into_iter().zip(["second", "third"]) {
        database(&mut system).fail_over(standby);
        assert!(is_committed(&till, "first").await);
        assert_eq!(words(&system), "hello");
        // A snapshot that the catch-up began would be whole by the end of these.
        for number in 0..5 {
            let id = format!("{id} {number}");
            answer(async || {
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
    let system = Arc::new(Mutex::new(system_with_movable_database()));
    let (scribe, next_standby) = (Arc::<Scribe>::default(), Arc::new(Mutex::new(None)));
    let held = (
        Arc::downgrade(&system),
        scribe.clone(),
        next_standby.clone(),
    );
    let pool = PgPoolOptions::new().before_acquire(move |_, _| {
        let (system, scribe, next_standby) = &held;
        // The third run is the first of the catch-up.
        let standby = next_standby
            .lock()
            .take_if(|_| scribe.runs.load(Ordering::SeqCst) == 3);
        let stays = standby.is_none();
        if let Some((standby, system)) = standby.zip(system.upgrade()) {
            database(&mut system.lock()).fail_over(standby);
        }
        Box::pin(async move { Ok(stays) })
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
        eventually("the word is written", async || {
            words(&system.lock()).ends_with(word).then_some(())
        })
        .await;
    }
    deposit(&till, "after the words").await?;

    database(&mut system.lock()).fail_over(first_standby);
    eventually("the second failover has come", async || {
        next_standby.lock().is_none().then_some(())
    })
    .await;
    assert!(is_committed(&till, "after the words").await);
    assert_eq!(words(&system.lock()), "hello world");
    Ok(till.stop().await?)
}

/// Runs statements while nobody is connected to the shop's database.
fn with_database_closed(server: &Postgres, statements: &[&str]) {
    let close = [
        "ALTER DATABASE postgres ALLOW_CONNECTIONS false",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'postgres'",
    ];
    let mut psql = server.program("psql");
    psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-d", "template1"]);
    for statement in close
        .iter()
        .chain(statements)
        .chain(&["ALTER DATABASE postgres ALLOW_CONNECTIONS true"])
    {
        psql.args(["-c", statement]);
    }
    crate::printed(psql.output().unwrap(), 0);
}

/// Such a copy has the same files and the same server as the original, so only its rows show that it is older.
#[tokio::test(flavor = "multi_thread")]
async fn a_template_copy_that_is_put_back_under_load_catches_up_and_decides_nothing_twice() {
    let mut shop = System::new(1, true);
    shop.add([CHECKOUT.join(",").as_str(); 2]).await;
    books::seed(&shop).await;
    let load = Load::through_failovers(&shop, 16, 2.0);
    load.advance(50).await;
    with_database_closed(
        database(&mut shop),
        &["CREATE DATABASE backup TEMPLATE postgres"],
    );
    load.advance(100).await;
    let put_back = [
        "DROP DATABASE postgres WITH (FORCE)",
        "ALTER DATABASE backup RENAME TO postgres",
    ];
    with_database_closed(database(&mut shop), &put_back);
    load.advance(100).await;
    books::check(&shop, load.end_at(0).await).await;
    assert!((shop.log(0) + &shop.log(1)).contains("has caught up"));
}

/// Makes a deposit while the server does not sync by default and the journal takes nothing, and then has the server
/// lose what it holds only in memory. The server recovers without a restart.
async fn survives_crash_recovery(
    deposit: impl AsyncFnOnce(&Service) -> Result<()>,
) -> Result<System> {
    let mut system = System::new(1, true);
    refuse_subject(&mut system, "unused");
    let till = till(system.config()).await?;
    let server = database(&mut system);
    server.sql("CREATE TABLE public.receipts (id text)")?;
    server.sql("ALTER SYSTEM SET synchronous_commit = off")?;
    server.sql("SELECT pg_reload_conf()")?;
    eventually("syncing is off", async || {
        (server.sql("SHOW synchronous_commit").ok()? == "off").then_some(())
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
    let server = database(&mut system);
    let has_recovered = async || {
        wal_writer(server)
            .ok()
            .filter(|writer| !writer.is_empty() && *writer != first_writer)
    };
    eventually("PostgreSQL has recovered", has_recovered).await;
    refuse_subject(&mut system, "unused");

    assert_eq!(coins(&till).await, 1);
    eventually("the deposit is settled", async || {
        is_committed(&till, "first").await.then_some(())
    })
    .await;
    till.stop().await?;
    Ok(system)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_outlives_crash_recovery_on_a_server_that_does_not_sync() -> Result<()> {
    survives_crash_recovery(async |till| {
        Ok(till
            .start::<Deposit>("first", &DepositAsked)
            .await
            .map(drop)?)
    })
    .await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_callers_transaction_outlives_crash_recovery_on_a_server_that_does_not_sync() -> Result<()>
{
    let mut system = survives_crash_recovery(async |till| {
        let Some(Pool::Postgres(pool)) = till.pool() else {
            unreachable!()
        };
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
        database(&mut system).sql("SELECT id FROM public.receipts")?,
        "first"
    );
    Ok(())
}
