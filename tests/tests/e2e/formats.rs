//! Data of every released format opens, and its sagas finish.

use pavane_tests::fixture::{self, ORDERS};
use pavane_tests::{books, http};

async fn finishes(format: u32, has_postgres: bool, has_stores: bool) {
    let shop = fixture::open(format, has_postgres, has_stores).await;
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
    assert!(
        !["damaged", "published again", "snapshot is being taken"]
            .iter()
            .any(|sign| log.contains(sign)),
        "{log}"
    );
    assert_eq!(log.contains("has caught up"), !has_stores, "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_on_sqlite() {
    finishes(1, false, true).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_on_postgres() {
    finishes(1, true, true).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_from_its_journals() {
    finishes(1, false, false).await;
}
