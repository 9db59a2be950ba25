//! An exported saga can be played against one service.

use serde_json::json;

use crate::fixtures::*;

/// An export of a declined checkout, in which inventory answered as given.
fn export(history: &[pavane::protocol::Envelope], reserved: &str) -> String {
    let mut export = String::new();
    for event in history {
        let mut headers = std::collections::BTreeMap::new();
        event.write_headers(|name, value| {
            headers.insert(name, value);
        });
        let body = if event.payload.name == "reserved" {
            reserved
        } else {
            str::from_utf8(&event.payload.body.0).unwrap()
        };
        let line = json!({
            "sequence": 1,
            "time": event.time,
            "name": event.payload.name,
            "headers": headers,
            "body": body,
        });
        export += &format!("{line}\r\n");
    }
    export
}

async fn replayed(reserved: &str) -> Notes {
    let shop = Shop::open().await;
    shop.run("declined").await;

    // A new harness pauses the clock, which the first one has already done.
    tokio::time::resume();
    let test = Harness::new();
    let notes = Notes::default();
    start_with_notes(&test, "inventory", Inventory, &notes).await;
    test.replay(&export(&shop.test.history(), reserved)).await;
    notes
}

#[tokio::test]
async fn an_exported_saga_plays_against_one_service() {
    assert_eq!(replayed(r#""declined""#).await.all(), ["release"]);
}

#[tokio::test]
#[should_panic(expected = "unlike in the export")]
async fn an_exported_saga_fails_the_test_if_a_step_now_answers_otherwise() {
    replayed(r#""something else""#).await;
}
