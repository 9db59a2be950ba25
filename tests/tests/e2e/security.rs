//! Credentials, TLS, permissions, and servers that will not do.

use std::io::{BufRead, BufReader, Write};
use std::time::SystemTime;

use base64::prelude::*;
use pavane::{Config, Service};
use pavane_dev::{Nats, free_port};
use pavane_tests::books::{self, Load};
use pavane_tests::system::{CHECKOUT, Replica, System};
use pavane_tests::{http, program, source};
use serde_json::json;

use crate::printed;

fn shop_says(nats: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let said = printed(
        program("shop")
            .args([
                "--only",
                "orders",
                "--http",
                "127.0.0.1:0",
                "--nats",
                nats,
                "--data",
            ])
            .arg(folder.path())
            .output()
            .unwrap(),
        1,
    );
    assert_eq!(said.lines().count(), 1, "{said}");
    said
}

#[test]
fn a_server_without_jetstream_or_too_old_gets_one_clear_line() {
    let folder = tempfile::tempdir().unwrap();
    let bare = Nats::new(folder.path(), free_port().unwrap())
        .started()
        .unwrap();
    assert!(shop_says(&bare.url()).contains("has no JetStream"));

    let old = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("nats://{}", old.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = old.accept().unwrap();
        socket
            .write_all(b"INFO {\"version\":\"2.9.10\",\"jetstream\":true,\"headers\":true,\"max_payload\":1024}\r\n")
            .unwrap();
        BufReader::new(socket.try_clone().unwrap())
            .lines()
            .map_while(Result::ok)
            .filter(|line| line == "PING")
            .for_each(|_| _ = socket.write_all(b"PONG\r\n"));
    });
    assert!(shop_says(&url).contains("is version 2.9.10, and Pavane needs 2.14"));
}

pub(super) fn jwt(
    issuer: &nkeys::KeyPair,
    subject: &nkeys::KeyPair,
    mut claims: serde_json::Value,
    expiry: Option<SystemTime>,
) -> String {
    claims["version"] = 2.into();
    let expiry = expiry.map_or(0, |time| {
        time.duration_since(SystemTime::UNIX_EPOCH)
            .unwrap()
            .as_secs()
    });
    let parts = [
        json!({ "typ": "JWT", "alg": "ed25519-nkey" }),
        json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "exp": expiry, "nats": claims }),
    ];
    let signed = parts
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!(
        "{signed}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap())
    )
}

/// The credentials file of a new user of this account.
pub(super) fn credentials(account: &nkeys::KeyPair, expiry: Option<SystemTime>) -> String {
    let key = nkeys::KeyPair::new_user();
    let user = jwt(
        account,
        &key,
        json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 }),
        expiry,
    );
    format!(
        "-----BEGIN NATS USER JWT-----\n{user}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n",
        key.seed().unwrap()
    )
}

#[tokio::test]
async fn each_kind_of_credential_works_and_a_wrong_one_is_never_shown() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: String| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let (key, tls) = (
        nkeys::KeyPair::new_user(),
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
    );
    let (certificate, seed) = (file("cert.pem", tls.cert.pem()), key.seed().unwrap());
    let private = file("key.pem", tls.signing_key.serialize_pem());
    let (operator, account) = (
        nkeys::KeyPair::new_operator(),
        nkeys::KeyPair::new_account(),
    );
    let (system, no_limits) = (
        nkeys::KeyPair::new_account(),
        json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1 }),
    );
    let accounts = [(&account, no_limits), (&system, json!({}))].map(|(it, limits)| {
        format!(
            "{}: {}",
            it.public_key(),
            jwt(
                &operator,
                it,
                json!({ "type": "account", "limits": limits }),
                None
            )
        )
    });
    let by_jwt = format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {} }}",
        jwt(&operator, &operator, json!({ "type": "operator" }), None),
        system.public_key(),
        accounts.join(", ")
    );
    let by_key = format!(
        "authorization {{ users: [{{ nkey: {} }}] }}",
        key.public_key()
    );
    type Set<'a> = &'a dyn Fn(&mut pavane::Nats);
    let cases: [(String, Set); 6] = [
        ("authorization { token: hunter2 }".into(), &|nats| {
            nats.token = Some("hunter2".into())
        }),
        (
            "authorization { user: app, password: 'p@ss' }".into(),
            &|nats| nats.url = nats.url.replace("//", "//app:p%40ss@"),
        ),
        (by_key, &|nats| {
            nats.nkey_file = Some(file("seed", format!("{seed}\r\n")))
        }),
        (by_jwt, &|nats| {
            nats.credentials_file = Some(file("user.creds", credentials(&account, None)))
        }),
        (
            format!(
                "tls {{ cert_file: {certificate:?}, key_file: {private:?}, ca_file: {certificate:?}, verify: true }}"
            ),
            &|nats| {
                (nats.ca_file, nats.certificate_file, nats.key_file) = (
                    Some(certificate.clone()),
                    Some(certificate.clone()),
                    Some(private.clone()),
                );
            },
        ),
        ("authorization { token: hunter2 }".into(), &|nats| {
            (nats.token, nats.domain) = (Some("hunter2".into()), Some("hub".into()))
        }),
    ];
    for (at, (server, set)) in cases.into_iter().enumerate() {
        let server = file(
            "nats.conf",
            format!("jetstream {{ store_dir: $NATS_DATA, domain: hub }}\n{server}"),
        );
        let server = Nats::new(&folder.path().join(at.to_string()), free_port().unwrap())
            .with(["-c", server.to_str().unwrap()])
            .started()
            .unwrap();
        let mut config = Config::default();
        (config.nats.url, config.data, config.namespace) = (
            server.url().replace("//", "//app:wrong-secret@"),
            folder.path().join(at.to_string()),
            "other".into(),
        );
        let refusal = Service::builder("app", config.clone())
            .spawn()
            .await
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains("refused the connection") && !refusal.contains("wrong-secret"),
            "case {at}: {refusal}"
        );
        config.nats.url = server.url();
        set(&mut config.nats);
        Service::builder("app", config)
            .spawn()
            .await
            .unwrap_or_else(|error| panic!("case {at}: {error}"))
            .stop()
            .await
            .unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_least_privilege_the_shop_works_and_no_service_can_pose_as_another() {
    let (mut shop, users) = (
        System::new(1, false),
        [
            "admin",
            "orders",
            "inventory",
            "payments",
            "shipping",
            "notifications",
            "customers",
            "analytics",
            "tracker",
        ],
    );
    let server = Nats::new(&shop.folder().join("secured"), free_port().unwrap()).with([
        "-c".into(),
        source("nats/secured.conf").display().to_string(),
    ]);
    shop.nats = vec![
        users
            .iter()
            .fold(server, |server, user| {
                server.with_variable(
                    &format!("{}_PASSWORD", user.to_uppercase()),
                    format!("secret-{user}"),
                )
            })
            .started()
            .unwrap(),
    ];
    let log_in = |shop: &mut System, user: &str, creates: &str| {
        let settings = [
            ("NATS_USER", user.into()),
            ("NATS_PASSWORD", format!("secret-{user}")),
            ("PAVANE_CREATE_STREAMS", creates.into()),
        ];
        shop.environment = settings.map(|(name, value)| (name.into(), value)).into();
    };
    log_in(&mut shop, "orders", "off");
    assert!(
        printed(shop.command("orders", 0, 0).output().unwrap(), 1)
            .contains("the stream pavane-events does not exist")
    );
    log_in(&mut shop, "admin", "on");
    printed(shop.pavane(&[&["streams"], &users[1..8]].concat()), 0);
    for user in &users[1..] {
        log_in(&mut shop, user, "off");
        shop.replicas.push(Replica {
            only: (*user).into(),
            port: free_port().unwrap(),
            tracker_port: free_port().unwrap(),
            process: None,
        });
        shop.launch(shop.replicas.len() - 1);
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
    assert!(
        (0..CHECKOUT.len() + 4).all(|at| !shop.log(at).contains("Permissions Violation")
            && !shop.log(at).contains("secret-"))
    );

    let (errors, mut refused) = tokio::sync::mpsc::unbounded_channel();
    let options = async_nats::ConnectOptions::with_user_and_password(
        "inventory".into(),
        "secret-inventory".into(),
    );
    let inventory = options
        .event_callback(move |event| std::future::ready(_ = errors.send(event.to_string())))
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
    let system = System::new(1, false);
    for name in ["DATABASE_URL", "NATS_CREDS", "PAVANE_TRACKER_TOKEN"] {
        let said = crate::printed(
            system
                .command("payments", 0, 0)
                .env(name, "")
                .output()
                .unwrap(),
            1,
        );
        assert!(said.contains(&format!("{name} is set but empty")), "{said}");
        assert!(!system.folder().join("payments").exists());
    }
}
