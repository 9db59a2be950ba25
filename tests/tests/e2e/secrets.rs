//! Secret fields stay out of logs, pages and exports.

use std::path::PathBuf;

use async_nats::HeaderMap;
use pavane_tests::system::System;
use pavane_tests::wait_until;
use pavane_tests::{eventually, http};
use serde_json::json;

use crate::support::printed;

const EMAIL: &str = "ann-7319@example.com";

/// A stream that holds a customer's secret email, and no running service.
async fn with_a_customer() -> System {
    let mut shop = System::on_sqlite();
    shop.add(["customers"]).await;
    let status = http::put(
        &shop.url("customers", "/customers/c"),
        json!({ "name": "Ann", "email": EMAIL }),
    )
    .await
    .status;
    assert_eq!(status, 200);
    wait_until("the event is published", async || {
        export(&shop, &[]).contains("Ann")
    })
    .await;
    assert!(shop.process(0).stop().success());
    shop
}

fn export(shop: &System, options: &[&str]) -> String {
    printed(shop.pavane(&[&["export"], options].concat()), 0)
}

fn import(shop: &System, export: &str, options: &[&str], code: i32) -> String {
    let file: PathBuf = shop.folder().join("export.jsonl");
    std::fs::write(&file, export).unwrap();
    printed(
        shop.pavane(&[&["import", file.to_str().unwrap()], options].concat()),
        code,
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_masks_secrets_unless_asked_and_only_an_unmasked_one_can_be_imported() {
    let mut shop = with_a_customer().await;
    let masked = export(&shop, &[]);
    let clear = export(&shop, &["--with-secrets"]);
    assert!(masked.contains("•••"), "{masked}");
    assert!(!masked.contains(EMAIL), "{masked}");
    assert!(clear.contains(EMAIL), "{clear}");

    shop.set_variable("PAVANE_NAMESPACE", "copy");
    assert!(import(&shop, &masked, &[], 1).contains("--with-secrets"));

    // An import needs an empty stream, so this would be refused if any of the masked export had
    // reached the stream.
    assert_eq!(
        import(&shop, &clear, &[], 0),
        format!("Imported {} messages.\n", clear.lines().count())
    );
    assert!(export(&shop, &["--with-secrets"]).contains(EMAIL));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_says_which_messages_nats_dropped_as_duplicates() {
    let shop = with_a_customer().await;
    let clear = export(&shop, &["--with-secrets"]);
    let count = clear.lines().count();
    let again = import(&shop, &clear, &["--append"], 0);
    assert_eq!(
        again,
        format!("Imported 0 messages. The other {count} were already in the stream.\n")
    );

    shop.jetstream()
        .await
        .get_stream("pavane-events")
        .await
        .unwrap()
        .purge()
        .await
        .unwrap();
    let after_a_purge = import(&shop, &clear, &[], 1);
    assert!(
        after_a_purge.contains(&format!("{count} of the {count} messages were not stored")),
        "{after_a_purge}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_secret_of_an_unreadable_event_is_shown_nowhere() {
    const SECRET: &str = "731942865013";
    let mut shop = System::on_sqlite();
    shop.add(["notifications,tracker"]).await;
    let mut headers = HeaderMap::new();
    let attributes = [
        ("ce-specversion", "1.0"),
        ("ce-type", "customers.changed"),
        ("ce-id", "1"),
        ("ce-source", "crm"),
        ("ce-partitionkey", "c"),
        ("ce-fields", "!email"),
    ];
    for (name, value) in attributes {
        headers.insert(name, value);
    }
    let body = format!(r#"{{"name":"Ann","email":{SECRET}}}"#);
    let jetstream = shop.jetstream().await;
    jetstream
        .publish_with_headers("pavane.event.customers.changed", headers, body.into())
        .await
        .unwrap()
        .await
        .unwrap();

    let listed = eventually("the event is parked", async || {
        Some(printed(shop.pavane(&["parked", "list", "--json"]), 0))
            .filter(|listed| listed.contains("in `email`"))
    })
    .await;
    for shown in [listed, shop.log(0), export(&shop, &[])] {
        assert!(shown.contains("customers.changed"), "{shown}");
        assert!(!shown.contains(SECRET), "{shown}");
    }
}
