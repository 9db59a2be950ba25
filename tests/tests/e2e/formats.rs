//! Data of every released format opens, and its sagas finish.

use pavane_tests::fixture::{self, ORDERS, Restore};
use pavane_tests::system::Database;
use pavane_tests::{books, http};

async fn assert_sagas_finish(format: u32, database: Database, restore: Restore) {
    let shop = fixture::open(format, database, restore).await;
    books::check(&shop, ORDERS).await;
    http::until(
        &shop.url("tracker", "/api/sagas/checkout/order-19"),
        |saga| saga["status"] == "compensated",
    )
    .await;
    http::until(
        &shop.url("analytics", "/analytics/products/sku-2"),
        |sales| sales["orders"] == 2,
    )
    .await;

    for order in [0, 10] {
        http::until(
            &shop.url("notifications", &format!("/mails/order-{order}")),
            |mail| mail["sent"] == 1,
        )
        .await;
    }

    // A repair would hide a part that did not open.
    let log = shop.log(0);
    for sign in ["damaged", "published again", "snapshot is being taken"] {
        assert!(!log.contains(sign), "{log}");
    }
    assert_eq!(
        log.contains("has caught up"),
        restore == Restore::OnlyNats,
        "{log}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_opens_on_sqlite() {
    assert_sagas_finish(1, Database::Sqlite, Restore::Everything).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_opens_on_postgres() {
    assert_sagas_finish(1, Database::Postgres, Restore::Everything).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_is_rebuilt_from_its_journals() {
    assert_sagas_finish(1, Database::Sqlite, Restore::OnlyNats).await;
}
