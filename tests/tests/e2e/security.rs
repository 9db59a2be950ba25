//! Credentials, TLS, permissions, and servers that will not do.

use std::io::{BufRead, BufReader, Write};

use pavane::{Config, Service};
use pavane_dev::{Nats, free_port};
use pavane_tests::books;
use pavane_tests::load::Load;
use pavane_tests::system::System;
use pavane_tests::{http, program, source};
use serde_json::json;

use crate::support::credentials::{credentials, jwt};
use crate::support::printed;

/// Starts the shop on this NATS server, and returns the one line with which it gives up.
fn error_line_of_shop(nats: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut shop = program("shop");
    shop.args(["--only", "orders", "--http", "127.0.0.1:0", "--nats", nats]);
    shop.arg("--data").arg(folder.path());
    let said = printed(shop.output().unwrap(), 1);
    assert_eq!(said.lines().count(), 1, "{said}");
    said
}

#[test]
fn a_server_without_jetstream_or_too_old_gets_one_clear_line() {
    let folder = tempfile::tempdir().unwrap();
    let bare = Nats::new(folder.path(), free_port().unwrap())
        .started()
        .unwrap();
    assert!(error_line_of_shop(&bare.url()).contains("has no JetStream"));

    let old = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("nats://{}", old.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = old.accept().unwrap();
        let info = r#"{"version":"2.9.10","jetstream":true,"headers":true,"max_payload":1024}"#;
        socket
            .write_all(format!("INFO {info}\r\n").as_bytes())
            .unwrap();
        let reader = BufReader::new(socket.try_clone().unwrap());
        for line in reader.lines().map_while(Result::ok) {
            if line == "PING" {
                let _ = socket.write_all(b"PONG\r\n");
            }
        }
    });
    assert!(error_line_of_shop(&url).contains("is version 2.9.10, and Pavane needs 2.14"));
}

#[tokio::test]
async fn each_kind_of_credential_works_and_a_wrong_one_is_never_shown() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: String| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let key = nkeys::KeyPair::new_user();
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let certificate = file("cert.pem", tls.cert.pem());
    let seed = key.seed().unwrap();
    let private = file("key.pem", tls.signing_key.serialize_pem());
    let operator = nkeys::KeyPair::new_operator();
    let account = nkeys::KeyPair::new_account();
    let system = nkeys::KeyPair::new_account();
    let no_limits = json!({
        "subs": -1, "data": -1, "payload": -1, "conn": -1,
        "disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1,
    });
    let preload = |account: &nkeys::KeyPair, limits: serde_json::Value| {
        let claims = json!({ "type": "account", "limits": limits });
        format!(
            "{}: {}",
            account.public_key(),
            jwt(&operator, account, claims, None)
        )
    };
    let by_jwt = format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}, {} }}",
        jwt(&operator, &operator, json!({ "type": "operator" }), None),
        system.public_key(),
        preload(&account, no_limits),
        preload(&system, json!({}))
    );
    let by_key = format!(
        "authorization {{ users: [{{ nkey: {} }}] }}",
        key.public_key()
    );
    let by_certificate = format!(
        "tls {{ cert_file: {certificate:?}, key_file: {private:?}, ca_file: {certificate:?}, \
         verify: true }}"
    );

    // Each case has the server's settings, and a function that gives a client the right
    // credentials.
    type LogIn<'a> = &'a dyn Fn(&mut pavane::Nats);
    let cases: [(String, LogIn); 6] = [
        ("authorization { token: hunter2 }".into(), &|nats| {
            nats.token = Some("hunter2".into());
        }),
        (
            "authorization { user: app, password: 'p@ss' }".into(),
            &|nats| {
                nats.url = nats.url.replace("//", "//app:p%40ss@");
            },
        ),
        (by_key, &|nats| {
            nats.nkey_file = Some(file("seed", format!("{seed}\r\n")));
        }),
        (by_jwt, &|nats| {
            nats.credentials_file = Some(file("user.creds", credentials(&account, None)));
        }),
        (by_certificate, &|nats| {
            nats.ca_file = Some(certificate.clone());
            nats.certificate_file = Some(certificate.clone());
            nats.key_file = Some(private.clone());
        }),
        ("authorization { token: hunter2 }".into(), &|nats| {
            nats.token = Some("hunter2".into());
            nats.domain = Some("hub".into());
        }),
    ];
    for (index, (settings, log_in)) in cases.into_iter().enumerate() {
        let server = file(
            "nats.conf",
            format!("jetstream {{ store_dir: $NATS_DATA, domain: hub }}\n{settings}"),
        );
        let server = Nats::new(&folder.path().join(index.to_string()), free_port().unwrap())
            .with(["-c", server.to_str().unwrap()])
            .started()
            .unwrap();
        let mut config = Config::default();
        config.nats.url = server.url().replace("//", "//app:wrong-secret@");
        config.data = folder.path().join(index.to_string());
        config.namespace = "other".into();
        let refusal = Service::builder("app", config.clone())
            .spawn()
            .await
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains("refused the connection"),
            "case {index}: {refusal}"
        );
        assert!(!refusal.contains("wrong-secret"), "case {index}: {refusal}");
        config.nats.url = server.url();
        log_in(&mut config.nats);
        let started = Service::builder("app", config).spawn().await;
        let service = started.unwrap_or_else(|error| panic!("case {index}: {error}"));
        service.stop().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_least_privilege_the_shop_works_and_no_service_can_pose_as_another() {
    let mut shop = System::on_sqlite();
    let users = [
        "admin",
        "orders",
        "inventory",
        "payments",
        "shipping",
        "notifications",
        "customers",
        "analytics",
        "tracker",
    ];
    let mut server = Nats::new(&shop.folder().join("secured"), free_port().unwrap()).with([
        "-c".into(),
        source("nats/secured.conf").display().to_string(),
    ]);
    for user in users {
        let variable = format!("{}_PASSWORD", user.to_uppercase());
        server = server.with_variable(&variable, format!("secret-{user}"));
    }
    shop.nats = vec![server.started().unwrap()];

    let log_in = |shop: &mut System, user: &str, creates_streams: &str| {
        shop.environment.clear();
        shop.set_variable("NATS_USER", user);
        shop.set_variable("NATS_PASSWORD", format!("secret-{user}"));
        shop.set_variable("PAVANE_CREATE_STREAMS", creates_streams);
    };
    log_in(&mut shop, "orders", "off");
    let output = printed(shop.command("orders", 0, 0).output().unwrap(), 1);
    assert!(output.contains("the stream pavane-events does not exist"));

    log_in(&mut shop, "admin", "on");
    printed(shop.pavane(&[&["streams"], &users[1..8]].concat()), 0);
    for user in &users[1..] {
        log_in(&mut shop, user, "off");
        let index = shop.define(user);
        shop.launch(index);
    }
    shop.ready().await;
    books::seed(&shop).await;
    Load::start(&shop, 10, 2, 60.0).end_at(10).await;
    http::until(
        &shop.url("tracker", "/api/sagas?status=completed"),
        |page| page["sagas"][5].is_object(),
    )
    .await;
    http::until(&shop.url("tracker", "/api/services"), |services| {
        services[0]["vitals"]["ready"] == true
    })
    .await;

    for index in 0..shop.replicas.len() {
        let log = shop.log(index);
        assert!(!log.contains("Permissions Violation"), "{log}");
        assert!(!log.contains("secret-"), "{log}");
    }

    let (errors, mut refused) = tokio::sync::mpsc::unbounded_channel();
    let options = async_nats::ConnectOptions::with_user_and_password(
        "inventory".into(),
        "secret-inventory".into(),
    );
    let inventory = options
        .event_callback(move |event| {
            let _ = errors.send(event.to_string());
            std::future::ready(())
        })
        .connect(shop.nats_url())
        .await
        .unwrap();
    let forbidden = [
        "pavane.event.payments.held",
        "pavane.journal.payments",
        "$JS.API.STREAM.MSG.GET.pavane-journal-payments",
        "$JS.API.CONSUMER.CREATE.pavane-journal-payments.spy",
        "$JS.API.CONSUMER.DELETE.pavane-events.payments",
        "$JS.API.STREAM.CREATE.copy",
    ];
    for subject in forbidden {
        inventory.publish(subject, "{}".into()).await.unwrap();
        pavane_tests::eventually(&format!("{subject} is refused"), async || {
            refused
                .try_recv()
                .ok()
                .filter(|error| error.contains(subject))
        })
        .await;
    }
    let _listening = inventory
        .subscribe("pavane.journal.payments")
        .await
        .unwrap();
    pavane_tests::eventually("the subscription is refused", async || {
        refused
            .try_recv()
            .ok()
            .filter(|error| error.contains("Subscription"))
    })
    .await;
}

#[test]
fn a_variable_that_is_set_but_empty_stops_the_start_before_any_store_is_made() {
    let system = System::on_sqlite();
    for name in ["DATABASE_URL", "NATS_CREDS", "PAVANE_TRACKER_TOKEN"] {
        let output = system.command("payments", 0, 0).env(name, "").output();
        let said = printed(output.unwrap(), 1);
        assert!(said.contains(&format!("{name} is set but empty")), "{said}");
        assert!(!system.folder().join("payments").exists());
    }
}
