//! The shop keeps exact books while its database fails over or is put back, and through a deploy.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn quick_failovers_under_load_leave_exact_books() {
    let chaos = Chaos {
        sagas: 300,
        faults: 3,
        seed: 1,
        only: vec![Fault::Failover],
        other_shop: None,
    };
    chaos.run().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_deploy_under_load_leaves_exact_books() {
    let chaos = Chaos {
        sagas: 100,
        faults: 1,
        seed: 1,
        only: vec![Fault::Deploy],
        other_shop: None,
    };
    chaos.run().await;
}

/// Runs statements while nobody is connected to the shop's database.
fn with_database_closed(server: &Postgres, statements: &[&str]) {
    let close = [
        "ALTER DATABASE postgres ALLOW_CONNECTIONS false",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'postgres'",
    ];
    let mut psql = server.program("psql");
    psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-d", "template1"]);
    let reopen = ["ALTER DATABASE postgres ALLOW_CONNECTIONS true"];
    for statement in [&close[..], statements, &reopen].concat() {
        psql.args(["-c", statement]);
    }
    printed(psql.output().unwrap(), 0);
}

/// Such a copy has the same files and the same server as the original, so only its rows show that
/// it is older.
#[tokio::test(flavor = "multi_thread")]
async fn a_template_copy_that_is_put_back_under_load_catches_up_and_decides_nothing_twice() {
    let mut shop = System::on_postgres();
    shop.add([CHECKOUT.join(",").as_str(); 2]).await;
    books::seed(&shop).await;
    let load = Load::through_failovers(&shop, 16, 2.0);
    load.advance(50).await;
    with_database_closed(
        shop.postgres_mut(),
        &["CREATE DATABASE backup TEMPLATE postgres"],
    );
    load.advance(100).await;
    let put_back = [
        "DROP DATABASE postgres WITH (FORCE)",
        "ALTER DATABASE backup RENAME TO postgres",
    ];
    with_database_closed(shop.postgres_mut(), &put_back);
    load.advance(100).await;
    books::check(&shop, load.end_at(0).await).await;
    assert!((shop.log(0) + &shop.log(1)).contains("has caught up"));
}
