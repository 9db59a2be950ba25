//! Readers get every message, whatever its headers and subject, and while a node catches up.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_same_id_from_two_sources_is_two_events() -> Result<()> {
    let system = System::on_sqlite();
    let reader = spawn_ledger(system.config()).await?;
    let jetstream = system.jetstream().await;
    for source in ["east", "east", "west"] {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Nats-Msg-Id", format!("{source} 1001"));
        for (name, value) in [
            ("specversion", "1.0"),
            ("id", "1001"),
            ("source", source),
            ("type", "deposited"),
        ] {
            headers.insert(format!("ce-{name}"), value);
        }
        let body = serde_json::to_vec(&Deposited {
            note: source.into(),
        })?;
        jetstream
            .publish_with_headers("pavane.event.deposited", headers, body.into())
            .await?
            .await?;
    }
    assert_booked(&reader, &["east", "west"]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_starts_at_a_time_gets_only_later_events() -> Result<()> {
    let system = System::on_sqlite();
    let bank = spawn_bank(system.config()).await?;
    deposit(&system, &bank, "early").await?;
    let time = SystemTime::now();
    deposit(&system, &bank, "late").await?;
    assert_eq!(
        deposits_from(&system, ReadFrom::Time(time)).await?,
        ["late"]
    );
    assert!(
        deposits_from(&system, ReadFrom::Time(SystemTime::now()))
            .await?
            .is_empty()
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_gets_past_headers_that_the_client_cannot_parse() -> Result<()> {
    let system = System::on_sqlite();
    system.operator().await.prepare().await?;
    for (note, header) in [("a", "Till: 4"), ("b", "Till Number: 4"), ("c", "Till: 4")] {
        let body = serde_json::to_string(&Deposited { note: note.into() })?;
        system.nats[0]
            .publish_raw("pavane.event.deposited", &format!("{header}\r\n"), &body)
            .unwrap();
    }
    assert_eq!(
        deposits_from(&system, ReadFrom::Beginning).await?,
        ["a", "b", "c"]
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_on_subjects_that_the_client_cannot_parse_hold_nothing_up() -> Result<()> {
    let system = System::on_sqlite();
    let operator = system.operator().await;
    operator.prepare().await?;
    let mut socket = std::net::TcpStream::connect(system.nats_url().trim_start_matches("nats://"))?;
    socket.write_all(b"CONNECT {\"headers\":true}\r\n")?;

    // One is not UTF-8, and the other has a no-break space. Their words match the filter for
    // operator commands.
    for source in [&b"K\xf6ln"[..], "New\u{a0}York".as_bytes()] {
        let rest = b".pavane.order.ledger 18 20\r\nNATS/1.0\r\na: b\r\n\r\n{}\r\n";
        socket.write_all(&[b"HPUB pavane.event.", source, rest].concat())?;
    }
    eventually("both are stored", async || {
        let extent = operator.extent().await.ok();
        extent.filter(|extent| extent.messages == 2)
    })
    .await;

    let reader = spawn_ledger(system.config()).await?;
    reader
        .emit(&Deposited {
            note: "after".into(),
        })
        .await?;
    assert_booked(&reader, &["after"]).await;
    eventually("both are parked", async || {
        let parked = reader.parked(9).await.ok();
        parked.filter(|parked| parked.len() == 2)
    })
    .await;
    Ok(())
}

async fn deposits_from(system: &System, from: ReadFrom) -> Result<Vec<String>> {
    let mut reader = system.operator().await.read(from, &["deposited"]).await?;
    let mut notes = Vec::new();
    while !reader.is_at_end() {
        for message in reader.next().await? {
            notes.push(serde_json::from_slice::<Deposited>(&message.body)?.note);
        }
    }
    Ok(notes)
}

/// Three nodes, which catch up as slowly as over a poor link.
fn slow_cluster(system: &System) -> Result<Vec<Nats>> {
    let ports = [free_port()?, free_port()?, free_port()?];
    let routes = ports
        .map(|port| format!("\"nats://127.0.0.1:{port}\""))
        .join(", ");
    let mut nodes = Vec::new();
    for (number, port) in ports.into_iter().enumerate() {
        let file = system.folder().join(format!("slow-{number}.conf"));
        let settings = format!(
            "server_name: slow-{number}\n\
             jetstream {{ store_dir: $NATS_DATA, max_outstanding_catchup: 1KB }}\n\
             cluster {{ name: slow, listen: \"127.0.0.1:{port}\", routes: [{routes}] }}"
        );
        std::fs::write(&file, settings)?;
        let node = Nats::new(&file.with_extension(""), free_port().unwrap());
        nodes.push(
            node.with(["-c".into(), file.display().to_string()])
                .started()
                .unwrap(),
        );
    }
    Ok(nodes)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_reader_reaches_the_end_while_a_node_is_catching_up() -> Result<()> {
    let mut system = System::on_sqlite();
    system.nats = slow_cluster(&system)?;
    eventually("the stream is made", async || {
        system.operator().await.prepare().await.ok()
    })
    .await;

    let mut lagging = system.nats.pop().unwrap();
    lagging.stop();
    let jetstream = jetstream::new(async_nats::connect(system.nats[0].url()).await?);
    let publish = async |name: &str, body: &'static str| {
        jetstream
            .publish(format!("pavane.event.{name}"), body.into())
            .await
    };
    eventually("two nodes go on", async || {
        publish("other", "").await.ok()?.await.ok()
    })
    .await;

    for _ in 0..30 {
        let mut acks = Vec::new();
        for _ in 0..1000 {
            acks.push(publish("other", "").await?);
        }
        for ack in acks {
            ack.await?;
        }
    }
    publish("deposited", r#"{"note":"last"}"#).await?.await?;

    lagging.restart().unwrap();

    // NATS puts each reader on a node of its own choosing, and may refuse one while the nodes meet.
    let mut finished = 0;
    wait_until("twenty readers have finished", async || {
        let readers = (0..5).map(|_| deposits_from(&system, ReadFrom::Beginning));
        for notes in join_all(readers).await.into_iter().flatten() {
            assert_eq!(notes, ["last"]);
            finished += 1;
        }
        finished >= 20
    })
    .await;
    Ok(())
}
