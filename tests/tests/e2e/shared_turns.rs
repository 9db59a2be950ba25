//! SQL handlers that share turns on PostgreSQL keep their own fates, and hold nobody up.

use futures_util::future::try_join_all;
use pavane::prelude::*;
use pavane::sqlx::{self, Executor, PgConnection};
use pavane_tests::eventually;
use pavane_tests::system::System;

const ACCOUNTS: i32 = 40;
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS balances AS SELECT generate_series(0, 39) AS account, 0 AS cents;
    CREATE TABLE IF NOT EXISTS entries (saga text PRIMARY KEY, transaction bigint DEFAULT txid_current())";

#[derive(Clone, Event, Serialize, Deserialize)]
#[event("asked")]
pub struct Asked {
    from: i32,
    to: i32,
    script: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("moved")]
pub struct Moved;

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("refused")]
pub struct Refused;

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("count")]
struct Count(usize);

saga! { pub Transfer { Move: Asked => Moved | Refused, pivot; } }

struct Bank;

#[pavane::handlers]
impl Bank {
    #[step(Transfer::Move, compensate = none, timeout = "2min")]
    async fn transfer(
        &self,
        it: &Asked,
        cx: &mut Context,
        db: &mut PgConnection,
    ) -> Outcome<Moved, Refused> {
        sqlx::query("INSERT INTO entries VALUES ($1)")
            .bind(cx.saga_id())
            .execute(&mut *db)
            .await?;
        let claim = "SELECT coalesce(current_setting('app.tenant', true), '') = '' AND set_config('app.tenant', 'x', true) = 'x'";
        if !sqlx::query_scalar::<_, bool>(claim)
            .fetch_one(&mut *db)
            .await?
        {
            return fatal("another handler's setting is still in force");
        } else if it.script == "blocked" {
            db.execute("SELECT pg_advisory_xact_lock(7)").await?;
        }
        // One transfer takes its locks in order, but several in one transaction do not.
        for (account, cents) in [(it.from, -1), (it.to, 1)] {
            let add = sqlx::query("UPDATE balances SET cents = cents + $2 WHERE account = $1");
            match add.bind(account).bind(cents).execute(&mut *db).await {
                // Only a wait as long as a transaction of its own allows may end like this, and none is that long.
                Err(_) if it.script == "timid" => return reject(Refused),
                result => result?,
            };
        }
        cx.update(&it.from.to_string(), |sent: &mut One<Count>| {
            sent.or_default().0 += 1
        });
        match (it.script.as_str(), cx.attempt()) {
            ("rejects", _) => return reject(Refused),
            ("idles", 1) => tokio::time::sleep(std::time::Duration::from_secs(5)).await,
            ("fails", 1) => _ = db.execute("SELECT 1 / 0").await?,
            ("swallows", 1) => _ = db.execute("SELECT 1 / 0").await,
            _ => {}
        }
        Ok(Moved)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn crossing_transfers_on_two_replicas_each_count_once_while_one_is_blocked() -> Result<()> {
    let (system, mut random) = (System::new(1, true), fastrand::Rng::with_seed(1));
    let bank = || {
        Service::builder("bank", system.config())
            .set_up(TABLES)
            .handle(Bank)
            .spawn()
    };
    let (banks, sql) = (try_join_all([bank(), bank()]).await?, |sql| {
        system.postgres.as_ref().unwrap().sql(sql).unwrap()
    });
    let Some(pavane::Pool::Postgres(pool)) = banks[0].pool() else {
        unreachable!()
    };
    let mut blocker = pool.begin().await?;
    blocker.execute("SELECT pg_advisory_xact_lock(7)").await?;

    let transfers = Vec::from_iter((0..1500).map(|number| {
        let from = random.i32(0..ACCOUNTS - 1);
        let script = ["rejects", "fails", "swallows", "timid"]
            .get(random.usize(..20))
            .unwrap_or(&"fine");
        Asked {
            from,
            to: random.i32(from + 1..ACCOUNTS),
            script: if number == 1200 { "blocked" } else { script }.into(),
        }
    }));
    let runs = transfers
        .iter()
        .cloned()
        .enumerate()
        .map(|(number, transfer)| {
            let bank = banks[number % 2].clone();
            tokio::spawn(async move {
                // A start that cannot get its locks is refused, and a caller tries again.
                loop {
                    if let Ok(saga) = bank.start::<Transfer>(&number.to_string(), &transfer).await {
                        return saga.settled().await.unwrap().is_committed()
                            == (transfer.script != "rejects");
                    }
                }
            })
        });
    let runs = Vec::from_iter(runs);
    let open = || runs.iter().filter(|run| !run.is_finished()).count();
    eventually("only the blocked one is left", async || {
        (open() == 1).then_some(())
    })
    .await;
    blocker.rollback().await?;
    assert!(
        try_join_all(runs)
            .await?
            .into_iter()
            .all(|is_right| is_right)
    );

    let kept = Vec::from_iter(transfers.iter().filter(|it| it.script != "rejects"));
    let count =
        |matches: &dyn Fn(&Asked) -> bool| kept.iter().filter(|it| matches(it)).count() as i32;
    let balances = (0..ACCOUNTS)
        .map(|account| count(&|it| it.to == account) - count(&|it| it.from == account));
    assert_eq!(
        sql("SELECT string_agg(cents::text, ',' ORDER BY account) FROM bank.balances"),
        Vec::from_iter(balances.map(|cents| cents.to_string())).join(",")
    );
    assert_eq!(
        banks[0]
            .list::<Count>(None, 99)
            .await?
            .iter()
            .map(|sent| sent.value.0)
            .sum::<usize>(),
        kept.len()
    );
    let shared = sql("SELECT count(*), count(DISTINCT transaction) < count(*) FROM bank.entries");
    assert_eq!(shared, format!("{}|t", kept.len()));
    Ok(try_join_all(banks.iter().map(Service::stop))
        .await
        .map(drop)?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_idles_until_its_session_is_ended_uses_up_an_attempt() -> Result<()> {
    let system = System::new(1, true);
    let bank = Service::builder("bank", system.config())
        .set_up(TABLES)
        .handle(Bank)
        .spawn()
        .await?;
    let saga = bank
        .start::<Transfer>(
            "1",
            &Asked {
                from: 0,
                to: 1,
                script: "idles".into(),
            },
        )
        .await?;
    assert!(saga.settled().await?.is_committed());
    Ok(bank.stop().await?)
}
