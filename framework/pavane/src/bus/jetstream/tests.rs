//! Streams and consumers that someone else has set up, on a real server.

use serde_json::{Value, json};

use super::*;

async fn connect(server: &pavane_dev::Nats) -> JetStream {
    let mut config = Config::default();
    config.nats.url = server.url();
    JetStream::connect(&config, "bank").await.unwrap()
}

async fn call(bus: &JetStream, call: &str, body: Value) -> Value {
    bus.api.call(call, &body).await.unwrap()
}

fn subscription(filter: &str, start: Start) -> Subscription {
    Subscription {
        stream: Stream::Foreign("theirs".into()),
        name: "bank".into(),
        filters: [filter.to_owned()].into(),
        start,
    }
}

#[tokio::test]
async fn a_stream_with_settings_that_pavane_never_uses_can_be_described() {
    let folder = tempfile::tempdir().unwrap();
    let server = pavane_dev::Nats::start(folder.path()).unwrap();
    let bus = connect(&server).await;
    let settings = json!({
        "name": "theirs",
        "subjects": ["theirs.>"],
        "max_msgs": 10,
        "compression": "s2",
        "republish": { "dest": "copies.>" },
        "subject_transform": { "dest": "moved.>" },
        "max_consumers": u32::MAX,
        "consumer_limits": { "max_ack_pending": 5, "inactive_threshold": -1 },
        "sources": [
            { "name": "far", "external": { "api": "$JS.far.API" } },
            { "name": "near", "subject_transforms": [{ "src": "near.>" }] },
        ],
    });
    call(&bus, "STREAM.CREATE.theirs", settings).await;

    let state = bus.state(&Stream::Foreign("theirs".into())).await.unwrap();

    assert!(state.evicts);
}

#[tokio::test]
async fn new_filters_leave_a_consumers_other_settings_as_they_were() {
    let folder = tempfile::tempdir().unwrap();
    let server = pavane_dev::Nats::start(folder.path()).unwrap();
    let bus = connect(&server).await;
    let stream = json!({ "name": "theirs", "subjects": ["theirs.>"] });
    call(&bus, "STREAM.CREATE.theirs", stream).await;
    let tuned = json!({
        "durable_name": "bank",
        "description": "tuned by an operator",
        "ack_policy": "explicit",
        "filter_subjects": ["theirs.old"],
        "deliver_policy": "by_start_time",
        "opt_start_time": "2026-01-02T03:04:05.123456789Z",
        "backoff": [8_000_000_000u64, 9_000_000_000u64],
        "max_ack_pending": 77,
        "max_batch": 50,
        "sample_freq": "1000",
    });
    let request = json!({ "stream_name": "theirs", "config": tuned });
    let mut before = call(&bus, "CONSUMER.CREATE.theirs.bank", request).await;

    let wanted = subscription("theirs.new", Start::New);
    bus.subscribe(&wanted).await.unwrap();

    let after = call(&bus, "CONSUMER.INFO.theirs.bank", json!({})).await;
    before["config"]["filter_subjects"] = json!(["theirs.new"]);
    assert_eq!(after["config"], before["config"]);
}

#[tokio::test]
async fn a_consumer_of_a_work_queue_starts_with_all_of_it_whatever_was_asked() {
    let folder = tempfile::tempdir().unwrap();
    let server = pavane_dev::Nats::start(folder.path()).unwrap();
    let bus = connect(&server).await;
    let queue = json!({ "name": "theirs", "subjects": ["theirs.>"], "retention": "workqueue" });
    call(&bus, "STREAM.CREATE.theirs", queue).await;
    let job = Message::plain("theirs.job".into(), 1, Bytes::new());
    bus.publish(vec![job]).await.unwrap();

    let wanted = subscription("theirs.job", Start::Sequence(5));
    let consumer = bus.subscribe(&wanted).await.unwrap();

    assert_eq!(consumer.backlog, 1);
}
