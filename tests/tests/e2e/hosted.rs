//! Accounts with limits, and servers that are reached in other ways than by plain TCP.

use std::time::{Duration, SystemTime};

use async_nats::jetstream;
use nkeys::KeyPair;
use pavane::admin::Operator;
use pavane::prelude::*;
use pavane::{Config, Error, ReadFrom};
use pavane_dev::{Nats, free_port};
use pavane_tests::eventually;
use pavane_tests::system::System;
use pavane_tests::wait_until;
use serde_json::{Value, json};

use crate::bank::{self, Deposit, in_folder};
use crate::support::credentials::{credentials, jwt};
use crate::support::nats::{
    start_server, start_server_without_jetstream, write_file, write_settings,
};

fn cluster_settings(port: u16, routes: &[u16]) -> String {
    let url = |port| format!("\"nats://127.0.0.1:{port}\"");
    let urls: Vec<String> = routes.iter().map(url).collect();
    let routes = urls.join(", ");
    format!("cluster {{ name: hosted, listen: \"127.0.0.1:{port}\", routes: [{routes}] }}")
}

/// Starts a cluster, and returns its nodes and the ports of their routes.
fn cluster(system: &System, size: usize, settings: &str) -> (Vec<Nats>, Vec<u16>) {
    let ports: Vec<_> = (0..size).map(|_| free_port().unwrap()).collect();
    let node = |&port| {
        start_server(
            system,
            &format!("node-{port}"),
            &format!("{}\n{settings}", cluster_settings(port, &ports)),
        )
    };
    (ports.iter().map(node).collect(), ports)
}

/// Takes a deposit from the journal through the stream to the consumer, and then reads the stream
/// as a view does.
async fn assert_works(config: Config) -> Result<()> {
    let service = bank::spawn(config.clone()).await?;
    service.emit(&Deposit(7)).await?;
    assert_eq!(
        eventually("it is booked", async || bank::balance(&service, "deposits")
            .await)
        .await,
        7
    );

    let operator = Operator::connect("test", &config).await?;
    let read = async || {
        operator
            .read(ReadFrom::Beginning, &["deposited"])
            .await
            .ok()?
            .next()
            .await
            .ok()?
            .pop()
    };
    assert_eq!(eventually("it is read", read).await.body, "7");
    Ok(service.stop().await?)
}

async fn refusal(config: Config) -> String {
    match bank::spawn(config).await {
        Err(Error::Config(refusal)) => refusal.to_string(),
        other => panic!("it was not refused: {other:?}"),
    }
}

/// The settings of a server whose clients all belong to one account with these limits.
fn account(limits: &str) -> String {
    let users = "[{ user: app, password: app }]";
    format!("accounts {{ APP {{ jetstream {{ {limits} }}, users: {users} }} }}\nno_auth_user: app")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_of_the_account_stops_the_start_with_its_remedy() {
    let cases = [
        (
            "max_bytes_required: true",
            None,
            "Set PAVANE_STREAM_MAX_BYTES",
        ),
        (
            "disk_max_stream_bytes: 1MB",
            Some(2 << 20),
            "Set PAVANE_STREAM_MAX_BYTES to no more than",
        ),
        (
            "max_file: 3MB",
            Some(2 << 20),
            "Lower PAVANE_STREAM_MAX_BYTES",
        ),
        (
            "max_streams: 1",
            None,
            "one stream for events and one for each service",
        ),
    ];
    let mut system = System::on_sqlite();
    for (number, (limits, size, remedy)) in cases.into_iter().enumerate() {
        let name = format!("case-{number}");
        system.nats = vec![start_server(&system, &name, &account(limits))];
        let mut config = in_folder(&system, &name);
        config.stream_max_bytes = size;
        let said = refusal(config).await;
        assert!(said.contains(remedy), "{said}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_on_consumers_stops_the_start_with_its_remedy() -> Result<()> {
    let mut system = System::on_sqlite();
    system.nats = vec![start_server(
        &system,
        "hosted",
        &account("max_consumers: 1"),
    )];
    let operator = system.operator().await;
    operator.prepare().await?;
    let _only_one = operator.read(ReadFrom::Beginning, &["deposited"]).await?;
    let said = refusal(system.config()).await;
    assert!(said.contains("two consumers for each service"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_runs_within_the_limits_of_a_small_account() -> Result<()> {
    let mut system = System::on_sqlite();
    let limits = "max_bytes_required: true, max_file: 3MB, max_mem: 0, \
         max_streams: 2, max_consumers: 3, max_ack_pending: 10";
    system.nats = vec![start_server(&system, "hosted", &account(limits))];
    let mut config = system.config();
    config.stream_max_bytes = Some(1 << 20);
    assert_works(config).await
}

/// A NATS operator that issues accounts, as a hosting provider does.
struct Provider {
    key: KeyPair,
    accounts: Vec<String>,
}

impl Provider {
    fn new() -> Self {
        Self {
            key: KeyPair::new_operator(),
            accounts: Vec::new(),
        }
    }

    fn add_account(&mut self, mut limits: Value) -> KeyPair {
        let account = KeyPair::new_account();
        for unlimited in ["subs", "data", "payload", "conn"] {
            limits[unlimited] = (-1).into();
        }
        let token = jwt(
            &self.key,
            &account,
            json!({ "type": "account", "limits": limits }),
            None,
        );
        self.accounts
            .push(format!("{}: {token}", account.public_key()));
        account
    }

    fn into_settings(mut self) -> String {
        let system = self.add_account(json!({})).public_key();
        let operator = jwt(&self.key, &self.key, json!({ "type": "operator" }), None);
        let accounts = self.accounts.join(", ");
        format!(
            "operator: {operator}\nsystem_account: {system}\nresolver: MEMORY\n\
         resolver_preload {{ {accounts} }}"
        )
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_account_may_allow_only_one_replica_or_only_three() -> Result<()> {
    let mut system = System::on_sqlite();
    let mut provider = Provider::new();
    let tier = json!({ "disk_storage": -1, "streams": -1, "consumer": -1 });
    let accounts = ["R1", "R3"].map(|name| {
        (
            name,
            provider.add_account(json!({ "tiered_limits": { name: tier } })),
        )
    });
    let (nodes, _routes) = cluster(&system, 3, &provider.into_settings());
    system.nats = nodes;
    for (name, account) in accounts {
        let mut config = in_folder(&system, name);
        config.nats.credentials_file = Some(write_file(
            &system,
            "user.creds",
            &credentials(&account, None),
        ));
        assert_works(config).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn credentials_that_expire_are_read_again() -> Result<()> {
    let mut system = System::on_sqlite();
    let mut provider = Provider::new();
    let account =
        provider.add_account(json!({ "disk_storage": -1, "streams": -1, "consumer": -1 }));
    system.nats = vec![start_server(&system, "hosted", &provider.into_settings())];
    let mut config = system.config();
    config.nats.credentials_file = Some(system.folder().join("user.creds"));
    let (operator, expiry) = eventually("it connects before they expire", async || {
        let expiry = SystemTime::now() + Duration::from_secs(2);
        write_file(&system, "user.creds", &credentials(&account, Some(expiry)));
        Some((Operator::connect("test", &config).await.ok()?, expiry))
    })
    .await;
    tokio::time::sleep(expiry.duration_since(SystemTime::now()).unwrap_or_default()).await;
    eventually("it is locked out", async || operator.prepare().await.err()).await;

    write_file(&system, "user.creds", &credentials(&account, None));
    eventually("it is let in again", async || operator.prepare().await.ok()).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_of_two_is_refused_until_the_replicas_are_set_and_a_member_needs_no_jetstream()
-> Result<()> {
    let mut system = System::on_sqlite();
    let (nodes, routes) = cluster(&system, 2, "");
    system.nats = nodes;
    let said = refusal(system.config()).await;
    assert!(said.contains("set PAVANE_STREAM_REPLICAS"), "{said}");

    let member = start_server_without_jetstream(
        &system,
        "member",
        &cluster_settings(free_port().unwrap(), &routes),
    );
    let mut config = system.config();
    config.stream_replicas = Some(2);
    config.nats.url = member.url();
    assert_works(config).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leaf_node_needs_no_jetstream_of_its_own() -> Result<()> {
    let system = System::on_sqlite();
    let port = free_port().unwrap();
    let accounts = format!("{}\ndefault_js_domain {{ APP: \"\" }}", account(""));
    let listen = format!("leafnodes {{ listen: \"127.0.0.1:{port}\" }}");
    let _hub = start_server(&system, "hub", &format!("{listen}\n{accounts}"));
    let remote =
        format!("leafnodes {{ remotes: [{{ url: \"nats://app:app@127.0.0.1:{port}\" }}] }}");
    let leaf = start_server_without_jetstream(
        &system,
        "leaf",
        &format!("{remote}\ndefault_js_domain {{ \"$G\": \"\" }}"),
    );
    let mut config = system.config();
    config.nats.url = leaf.url();
    assert_works(config).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_may_be_reached_by_websocket() -> Result<()> {
    let system = System::on_sqlite();
    let port = free_port().unwrap();
    let _server = start_server(
        &system,
        "web",
        &format!("websocket {{ listen: \"127.0.0.1:{port}\", no_tls: true }}"),
    );
    let mut config = system.config();
    config.nats.url = format!("ws://127.0.0.1:{port}");
    assert_works(config).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_may_expect_tls_first() -> Result<()> {
    let mut system = System::on_sqlite();
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let certificate = write_file(&system, "cert.pem", &tls.cert.pem());
    let key = write_file(&system, "key.pem", &tls.signing_key.serialize_pem());
    let settings =
        format!("tls {{ cert_file: {certificate:?}, key_file: {key:?}, handshake_first: true }}");
    system.nats = vec![start_server(&system, "secure", &settings)];
    let mut config = system.config();
    config.nats.ca_file = Some(certificate);
    config.nats.tls_first = true;
    assert_works(config).await
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_that_are_done_leave_room_for_the_next() -> Result<()> {
    let system = System::on_sqlite();
    let operator = system.operator().await;
    operator.prepare().await?;
    let client = async_nats::connect(system.nats_url()).await?;
    let mut deletions = client
        .subscribe("$JS.API.CONSUMER.DELETE.pavane-events.*")
        .await?;
    let mut events = jetstream::new(client).get_stream("pavane-events").await?;

    let reader = operator.read(ReadFrom::Beginning, &["deposited"]).await?;
    assert_eq!(events.info().await?.state.consumer_count, 1);

    drop(reader);

    // The server would also remove the consumer after a while. Only the request shows that the
    // reader did it.
    tokio::time::timeout(
        Duration::from_secs(60),
        futures_util::StreamExt::next(&mut deletions),
    )
    .await?;
    wait_until("it is gone", async || {
        let info = events.info().await;
        info.is_ok_and(|info| info.state.consumer_count == 0)
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_from_before_the_payload_limit_was_lowered_is_read() -> Result<()> {
    let mut system = System::on_sqlite();
    system.nats = vec![start_server(&system, "hosted", "max_payload: 8MB")];
    system.operator().await.prepare().await?;
    system.nats[0]
        .publish_raw("pavane.event.large", "", &"x".repeat(5 << 20))
        .unwrap();
    system.nats[0].stop();
    write_settings(&system, "hosted", "max_payload: 1MB");
    system.nats[0].restart().unwrap();

    let mut reader = system
        .operator()
        .await
        .read(ReadFrom::Beginning, &["large"])
        .await?;
    let message = eventually("it is read", async || reader.next().await.unwrap().pop()).await;
    assert_eq!(message.body.len(), 5 << 20);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_goes_silent_is_given_up_and_found_again() -> Result<()> {
    let mut system = System::on_sqlite();
    let service = bank::spawn(system.config()).await?;
    let operator = system.operator().await;
    system.nats[0].process().unwrap().freeze();
    service.emit(&Deposit(3)).await?;
    assert!(
        tokio::time::timeout(Duration::from_secs(60), operator.extent())
            .await?
            .unwrap_err()
            .is_transient()
    );
    wait_until("it is given up", async || !service.health().connected).await;

    system.nats[0].process().unwrap().thaw();
    assert_eq!(
        eventually("it is booked", async || bank::balance(&service, "deposits")
            .await)
        .await,
        3
    );
    Ok(())
}
