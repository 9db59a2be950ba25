//! SQL handlers that share a turn on PostgreSQL each succeed or fail by themselves, and hold nobody
//! up.

use futures_util::future::try_join_all;
use pavane::prelude::*;
use pavane::sqlx::{self, Executor, PgConnection};
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::support::postgres_pool;

const ACCOUNTS: i32 = 40;
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS balances AS SELECT generate_series(0, 39) AS account, 0 AS cents;
    CREATE TABLE IF NOT EXISTS entries
        (saga text PRIMARY KEY, transaction bigint DEFAULT txid_current())";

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
        asked: &Asked,
        cx: &mut Context,
        db: &mut PgConnection,
    ) -> Outcome<Moved, Refused> {
        sqlx::query("INSERT INTO entries VALUES ($1)")
            .bind(cx.saga_id())
            .execute(&mut *db)
            .await?;
        let set_tenant = "SELECT coalesce(current_setting('app.tenant', true), '') = ''
            AND set_config('app.tenant', 'x', true) = 'x'";
        if !sqlx::query_scalar::<_, bool>(set_tenant)
            .fetch_one(&mut *db)
            .await?
        {
            return fatal("another handler's setting is still in force");
        }
        if asked.script == "blocked" {
            db.execute("SELECT pg_advisory_xact_lock(7)").await?;
        }
        // One transfer takes its locks in order, but several in one transaction do not.
        for (account, cents) in [(asked.from, -1), (asked.to, 1)] {
            let add = sqlx::query("UPDATE balances SET cents = cents + $2 WHERE account = $1");
            match add.bind(account).bind(cents).execute(&mut *db).await {
                // A handler may see a lock timeout only after waiting as long as it could in a
                // transaction of its own. No wait here is that long, so this rejection must never
                // happen.
                Err(_) if asked.script == "timid" => return reject(Refused),
                result => result?,
            };
        }
        cx.update(&asked.from.to_string(), |sent: &mut One<Count>| {
            sent.or_default().0 += 1
        });
        match (asked.script.as_str(), cx.attempt()) {
            ("rejects", _) => return reject(Refused),
            ("idles", 1) => tokio::time::sleep(std::time::Duration::from_secs(5)).await,
            ("fails", 1) => {
                db.execute("SELECT 1 / 0").await?;
            }
            ("swallows", 1) => {
                let _ = db.execute("SELECT 1 / 0").await;
            }
            _ => {}
        }
        Ok(Moved)
    }
}

/// One transfer in five misbehaves, and one waits for a lock that the test holds.
fn random_transfers(random: &mut fastrand::Rng) -> Vec<Asked> {
    let mut transfers = Vec::new();
    for _ in 0..1500 {
        let from = random.i32(0..ACCOUNTS - 1);
        let script = match random.usize(..20) {
            0 => "rejects",
            1 => "fails",
            2 => "swallows",
            3 => "timid",
            _ => "fine",
        };
        transfers.push(Asked {
            from,
            to: random.i32(from + 1..ACCOUNTS),
            script: script.into(),
        });
    }
    transfers[1200].script = "blocked".into();
    transfers
}

async fn has_right_verdict(bank: Service, number: usize, transfer: Asked) -> bool {
    // A start that cannot get its locks is refused, and a caller tries again.
    loop {
        if let Ok(saga) = bank.start::<Transfer>(&number.to_string(), &transfer).await {
            let should_commit = transfer.script != "rejects";
            return saga.settled().await.unwrap().is_committed() == should_commit;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn crossing_transfers_on_two_replicas_each_count_once_while_one_is_blocked() -> Result<()> {
    let system = System::on_postgres();
    let mut random = fastrand::Rng::with_seed(1);
    let bank = || {
        Service::builder("bank", system.config())
            .set_up(TABLES)
            .handle(Bank)
            .spawn()
    };
    let banks = try_join_all([bank(), bank()]).await?;

    let pool = postgres_pool(&banks[0]);
    let mut blocker = pool.begin().await?;
    blocker.execute("SELECT pg_advisory_xact_lock(7)").await?;

    let transfers = random_transfers(&mut random);
    let mut runs = Vec::new();
    for (number, transfer) in transfers.iter().enumerate() {
        let bank = banks[number % 2].clone();
        runs.push(tokio::spawn(has_right_verdict(
            bank,
            number,
            transfer.clone(),
        )));
    }
    let open = || runs.iter().filter(|run| !run.is_finished()).count();
    wait_until("only the blocked one is left", async || open() == 1).await;

    blocker.rollback().await?;
    assert!(
        try_join_all(runs)
            .await?
            .into_iter()
            .all(|is_right| is_right)
    );

    let kept: Vec<_> = transfers
        .iter()
        .filter(|transfer| transfer.script != "rejects")
        .collect();
    let mut balances = [0; ACCOUNTS as usize];
    for transfer in &kept {
        balances[transfer.from as usize] -= 1;
        balances[transfer.to as usize] += 1;
    }
    let balances: Vec<String> = balances.iter().map(i32::to_string).collect();
    let stored =
        system.sql("SELECT string_agg(cents::text, ',' ORDER BY account) FROM bank.balances");
    assert_eq!(stored, balances.join(","));

    let counts = banks[0].list::<Count>(None, 99).await?;
    let counted: usize = counts.iter().map(|sent| sent.value.0).sum();
    assert_eq!(counted, kept.len());

    let shared =
        system.sql("SELECT count(*), count(DISTINCT transaction) < count(*) FROM bank.entries");
    assert_eq!(shared, format!("{}|t", kept.len()));

    try_join_all(banks.iter().map(Service::stop)).await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_idles_until_its_session_is_ended_uses_up_an_attempt() -> Result<()> {
    let system = System::on_postgres();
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
