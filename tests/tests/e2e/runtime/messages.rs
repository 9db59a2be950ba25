//! Messages that are unreadable, refused, expired or foreign, and a server with low limits.

use super::*;
use crate::support::first_parked_error;

#[tokio::test]
async fn a_message_that_cannot_be_read_is_parked_with_its_bytes_and_the_rest_flow_on() -> Result<()>
{
    let system = System::on_sqlite();
    let service = spawn_counter(system.config()).await?;
    system
        .jetstream()
        .await
        .publish("pavane.event.ping", vec![0xff, 0].into())
        .await?
        .await?;
    service.emit(&ping("fine")).await?;
    assert_counted(&service, 1).await;

    let parked = service.parked(9).await?;
    assert_eq!(parked.len(), 1);
    assert_eq!(&parked[0].events[0].body.0[..], &[0xff, 0][..]);
    Ok(service.stop().await?)
}

#[tokio::test]
async fn an_event_that_the_server_refuses_after_its_commit_is_parked() -> Result<()> {
    let system = System::on_sqlite();
    let service = spawn_counter(system.config()).await?;
    let jetstream = system.jetstream().await;
    let config = jetstream
        .get_stream("pavane-events")
        .await?
        .cached_info()
        .config
        .clone();
    jetstream
        .update_stream(jetstream::stream::Config {
            max_message_size: 8000,
            ..config
        })
        .await?;
    service.emit(&ping(&"x".repeat(9000))).await?;
    service.emit(&ping("fine")).await?;
    assert_counted(&service, 1).await;

    let parked = service.parked(9).await?;
    assert!(parked[0].error.contains("`ping` cannot be published"));
    Ok(service.stop().await?)
}

#[tokio::test]
async fn events_that_expired_unread_are_reported() -> Result<()> {
    let system = System::on_sqlite();
    let reader = spawn_counter(system.config()).await?;
    let source = Service::builder("source", system.config()).spawn().await?;
    source.emit(&ping("read")).await?;
    assert_counted(&reader, 1).await;

    reader.stop().await?;
    source.emit(&ping("never read")).await?;
    source.stop().await?;
    system
        .jetstream()
        .await
        .get_stream("pavane-events")
        .await?
        .purge()
        .await?;
    let reader = spawn_counter(system.config()).await?;
    let notice = first_parked_error(&reader).await;
    assert!(notice.contains("left the stream before"), "{notice}");
    Ok(reader.stop().await?)
}

#[tokio::test]
async fn foreign_cloudevents_are_read_in_both_modes_and_plain_messages_published() -> Result<()> {
    let system = System::on_sqlite();
    let jetstream = system.jetstream().await;
    let mut theirs = jetstream
        .create_stream(jetstream::stream::Config {
            name: "THEIRS".into(),
            subjects: vec!["theirs.>".into()],
            ..Default::default()
        })
        .await?;
    let before = theirs.cached_info().config.clone();
    let headers = [("Ce-Id", "1"), ("ce-source", "/them"), ("CE-TYPE", "ping")]
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    jetstream
        .publish_with_headers(
            "theirs.in",
            headers.into_iter().collect(),
            r#"{"text":"binary"}"#.into(),
        )
        .await?
        .await?;
    for (id, kind) in [(1, "ping"), (2, "other"), (3, "ping")] {
        let event = serde_json::json!({
            "specversion": "1.0",
            "id": id.to_string(),
            "source": "/them",
            "type": kind,
            "data": { "text": "forward" },
        });
        jetstream
            .publish("theirs.in", event.to_string().into())
            .await?
            .await?;
    }
    let foreign = Foreign::new::<Ping>(
        "THEIRS",
        "theirs.in",
        Identity::CloudEvent,
        ReadFrom::Beginning,
    )
    .only_type("ping");
    let service = Service::builder("counter", system.config())
        .handle(Counter)
        .consume(foreign)
        .spawn()
        .await?;
    let last = async || {
        theirs
            .get_last_raw_message_by_subject("theirs.out")
            .await
            .ok()
    };
    assert_eq!(eventually("it is published", last).await.payload, "2");
    assert_eq!(theirs.info().await?.config, before);
    Ok(service.stop().await?)
}

#[tokio::test]
async fn a_servers_lower_limits_on_consumers_are_kept_to() -> Result<()> {
    let mut system = System::on_sqlite();
    let file = system.folder().join("limits.conf");
    let data = system.folder().join("limited");
    let limits =
        "jetstream { store_dir: $NATS_DATA, limits { max_ack_pending: 10, max_request_batch: 3 } }";
    std::fs::write(&file, limits)?;
    let server = pavane_dev::Nats::new(&data, pavane_dev::free_port()?);
    system.nats = vec![
        server
            .with(["-c".into(), file.display().to_string()])
            .started()?,
    ];
    let service = spawn_counter(system.config()).await?;
    for _ in 0..30 {
        service.emit(&ping("")).await?;
    }
    assert_counted(&service, 30).await;

    // A reader's first pull is refused, and an empty pull is not the stream's end.
    let mut reader = system
        .operator()
        .await
        .read(ReadFrom::Beginning, &["ping"])
        .await?;
    let mut read = 0;
    while !reader.is_at_end() {
        read += reader.next().await?.len();
    }
    assert_eq!(read, 30);
    Ok(service.stop().await?)
}

#[tokio::test]
async fn two_subscriptions_that_would_share_a_consumer_are_refused() {
    let system = System::on_sqlite();
    let read = |kind| {
        Foreign::new::<Ping>("THEIRS", "theirs.in", Identity::CloudEvent, ReadFrom::Now)
            .only_type(kind)
    };
    let service = Service::builder("counter", system.config())
        .handle(Counter)
        .consume(read("a"))
        .consume(read("b"));
    let error = service.spawn().await.unwrap_err().to_string();
    assert!(error.contains("`ping` is read from THEIRS twice"));
}
