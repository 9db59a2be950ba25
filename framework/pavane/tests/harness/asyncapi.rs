//! The AsyncAPI document.

use pavane::{Config, Foreign, Identity, ReadFrom};
use serde_json::json;

use crate::fixtures::*;

crate::events!(First = "a.b_c", Second = "a_b.c", Unread = "a.unread");

struct Reader;

#[pavane::handlers]
impl Reader {
    #[on]
    fn first(&self, _: &First) {}

    #[on]
    fn second(&self, _: &Second) {}
}

#[test]
fn each_event_has_its_own_channel_even_if_nobody_reads_it() {
    let service = Service::builder("a", Config::default())
        .handle(Reader)
        .emits::<Unread>();
    let document = pavane::asyncapi("A", "1", &[service]);

    let mut found = Vec::new();
    for operation in document["operations"].as_object().unwrap().values() {
        let reference = operation["channel"]["$ref"].as_str().unwrap();
        let channel = document
            .pointer(reference.strip_prefix('#').unwrap())
            .unwrap();
        found.push(json!([operation["action"], channel["address"]]));
    }
    let expected = [
        ["receive", "pavane.event.a.b_c"],
        ["receive", "pavane.event.a_b.c"],
        ["send", "pavane.event.a.unread"],
    ];
    assert_eq!(json!(found), json!(expected));
}

#[test]
fn an_event_from_another_teams_stream_has_that_streams_subject() {
    let foreign =
        Foreign::new::<First>("bank", "bank.paid", Identity::Position, ReadFrom::Beginning);
    let service = Service::builder("a", Config::default())
        .handle(Reader)
        .consume(foreign);
    assert_eq!(
        pavane::asyncapi("A", "1", &[service])["channels"]["a_b_c"]["address"],
        "bank.paid"
    );
}
