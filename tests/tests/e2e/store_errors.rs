//! What a service does when PostgreSQL answers too late or with an error, and how it words that.

use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};
use pavane_tests::eventually;
use pavane_tests::system::System;

use crate::bank::{self, Balance, Deposit, balance, set_balance};

/// The sequence `stalls` counts the calls of `stall_once`, also in transactions that roll back. The
/// first call takes longer than Pavane waits for an answer.
const STALL_ONCE: &str = "
    CREATE SEQUENCE public.stalls;
    CREATE FUNCTION public.stall_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('public.stalls') = 1 THEN PERFORM pg_sleep(6); END IF;
        RETURN NULL;
    END $$";

/// Matches the record of an entity.
const IS_ENTITY: &str = "get_byte(key, 0) = ascii('e')";

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_whose_answer_times_out_is_found_and_not_repeated() -> Result<()> {
    let system = System::on_postgres();
    let service = bank::spawn(system.config()).await?;
    system.sql(STALL_ONCE);
    system.sql(&format!(
        "CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON bank.pavane_record INITIALLY DEFERRED
         FOR EACH ROW WHEN ({}) EXECUTE FUNCTION public.stall_once()",
        IS_ENTITY.replace("key", "NEW.key")
    ));

    let add_one = |balance: &mut One<Balance>, _: &mut Context| {
        balance.or_default().0 += 1;
        Ok(())
    };
    service.update("a", add_one).await?;

    assert_eq!(system.sql("SELECT is_called FROM public.stalls"), "t");
    assert_eq!(balance(&service, "a").await, Some(1));
    Ok(())
}

/// The runtime has one thread, so both calls are queued before the turn begins.
#[tokio::test]
async fn a_turn_whose_write_times_out_is_committed_in_halves() -> Result<()> {
    let system = System::on_postgres();
    let service = bank::spawn(system.config()).await?;
    system.sql(&format!(
        "CREATE SEQUENCE public.stalls;
         CREATE FUNCTION public.stall_on_many() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF (SELECT count(*) FROM written WHERE {IS_ENTITY} AND version > 0) > 1 THEN
                 PERFORM nextval('public.stalls'), pg_sleep(5.5);
             END IF;
             RETURN NULL;
         END $$;
         CREATE TRIGGER stall_insert AFTER INSERT ON bank.pavane_record
             REFERENCING NEW TABLE AS written EXECUTE FUNCTION public.stall_on_many();
         CREATE TRIGGER stall_update AFTER UPDATE ON bank.pavane_record
             REFERENCING NEW TABLE AS written EXECUTE FUNCTION public.stall_on_many()"
    ));

    tokio::try_join!(
        set_balance(&service, "a", Some(1)),
        set_balance(&service, "b", Some(2))
    )?;

    assert_eq!(system.sql("SELECT is_called FROM public.stalls"), "t");
    assert_eq!(balance(&service, "a").await, Some(1));
    assert_eq!(balance(&service, "b").await, Some(2));
    Ok(())
}

struct Careless;

#[pavane::handlers]
impl Careless {
    #[on(attempts = 1)]
    async fn post(&self, _: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("SELECT 1 / 0").execute(db).await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_work_quotes_no_line_of_postgres_source_code() -> Result<()> {
    let system = System::on_postgres();
    let builder = Service::builder("careless", system.config()).handle(Careless);
    let service = builder.spawn().await?;

    service.emit(&Deposit(1)).await?;

    let parked = eventually("it is parked", async || service.parked(1).await.ok()?.pop()).await;
    assert!(parked.error.ends_with("division by zero"), "{parked:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_set_up_quotes_no_line_of_postgres_source_code() {
    let system = System::on_postgres();
    let builder = Service::builder("careless", system.config()).set_up("SELECT 1 / 0");

    let error = builder.handle(Careless).spawn().await.err().unwrap();

    assert!(error.to_string().ends_with("division by zero"), "{error}");
}
