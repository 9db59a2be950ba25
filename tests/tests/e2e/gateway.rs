//! Participants in Python, through the gateway and on NATS itself.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use pavane_dev::{Process, free_port};
use pavane_tests::http::Reply;
use pavane_tests::http::{self, client, put, send};
use pavane_tests::system::System;
use pavane_tests::{program, source};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::printed;

const SECRET: &str = "whsec_c2l4dGVlbi1ieXRlcy1vci1tb3Jl";

/// A command from a virtual environment that has the participants' requirements.
fn python(program: &str) -> Command {
    let requirements = source("tests/python/requirements.txt");
    let digest = hex::encode(Sha256::digest(std::fs::read(&requirements).unwrap()));
    let name = format!("python-{}", &digest[..12]);
    let folder = pavane_dev::once(&pavane_dev::cache(), &name, |folder| {
        pavane_dev::run(
            "Making a Python environment",
            Command::new("python3").args(["-m", "venv"]).arg(folder),
        )?;
        pavane_dev::run(
            "Installing Python packages",
            Command::new(folder.join("bin/pip"))
                .args(["install", "-r"])
                .arg(&requirements),
        )
    });
    let mut command = Command::new(folder.unwrap().join("bin").join(program));
    command
        .current_dir(source("tests/python"))
        .env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

#[test]
fn the_python_participants_pass_their_linter_and_type_checker() {
    let linted = python("ruff").args(["check", "--no-cache"]).output();
    printed(linted.unwrap(), 0);
    let checked = python("mypy")
        .args(["--strict", "--cache-dir=/dev/null", "."])
        .output();
    printed(checked.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn python_participants_commit_and_compensate_through_a_kill_of_the_gateway() {
    let system = System::on_sqlite();
    let port = free_port().unwrap();
    let participant_port = free_port().unwrap();
    let file = system.folder().join("gateway.toml");
    let text = std::fs::read_to_string(source("tests/python/gateway.toml")).unwrap();
    std::fs::write(
        &file,
        text.replace("8070", &port.to_string())
            .replace("9000", &participant_port.to_string()),
    )
    .unwrap();
    let start = |command: &mut Command, log: &str| {
        command
            .env("NATS_URL", system.nats_url())
            .env("PAVANE_DATA", system.folder());
        Process::start(command, &system.folder().join(log)).unwrap()
    };

    // The participant keeps its secret, while the gateway that is restarted has begun a rotation.
    let one_secret = [("PAVANE_GATEWAY_SECRET", SECRET)];
    let rotating = [
        ("PAVANE_GATEWAY_SECRET", "the secret of next year"),
        ("PAVANE_GATEWAY_PREVIOUS_SECRET", SECRET),
    ];
    let gateway = async |secrets: &[(&str, &str)]| {
        let process = start(
            program("pavane")
                .arg("gateway")
                .arg(&file)
                .envs(secrets.iter().copied()),
            "gateway.log",
        );
        http::until(&format!("http://127.0.0.1:{port}/healthz"), |_| true).await;
        process
    };
    let mut running = gateway(&one_secret).await;
    let _over_http = start(
        python("python")
            .args(["over_http.py", &participant_port.to_string()])
            .envs(one_secret),
        "http.log",
    );
    let native = start(
        python("python")
            .arg("native.py")
            .arg(system.folder().join("native.db")),
        "native.log",
    );

    let uri = |number: usize| format!("http://127.0.0.1:{port}/sagas/signup/user%20{number}");

    // Each plan makes the participants behave differently. The first two commit.
    let request = |number: usize| {
        let plan = ["free", "later", "taken", "unpaid"][number % 4];
        json!({ "name": format!("user {number}"), "plan": plan })
    };
    for number in 0..40 {
        assert_eq!(put(&uri(number), request(number)).await.status, 201);
        if number % 15 == 14 {
            running.kill();
            running = gateway(&rotating).await;
        }
    }
    for number in 0..40 {
        let Reply { status, body: saga } = put(&(uri(number) + "?wait=60"), request(number)).await;
        let (expected_status, expected_rejection) = match number % 4 {
            0 | 1 => ("completed", None),
            2 => ("compensated", Some("names.taken")),
            _ => ("compensated", Some("billing.refused")),
        };
        let log = native.log_tail();
        assert_eq!(status, 200, "{log}");
        assert_eq!(saga["status"], expected_status, "{log}");
        assert_eq!(
            saga["rejection"]["event"].as_str(),
            expected_rejection,
            "{log}"
        );
    }

    let committed = (0..40).filter(|number| number % 4 < 2);
    let kept: BTreeSet<String> = committed.map(|number| format!("user {number}")).collect();
    let kept = json!(kept);
    let expected_state = json!({ "accounts": kept, "welcomed": kept, "drafts": [] });
    http::until(&format!("http://127.0.0.1:{participant_port}/"), |state| {
        *state == expected_state
    })
    .await;

    let names = python("python")
        .arg("native.py")
        .arg(system.folder().join("native.db"))
        .arg("--names")
        .output();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&printed(names.unwrap(), 0)).unwrap(),
        kept
    );

    // A saga that is settled takes no other request, and can no longer be cancelled.
    assert_eq!(put(&uri(0), request(1)).await.status, 409);
    assert_eq!(send(client().delete(uri(0))).await.status, 409);
    assert_eq!(http::get(&uri(99)).await.status, 404);

    let reply = put(&(uri(2) + "/guests/mailer"), json!({})).await;
    assert_eq!(reply.body["result"], "duplicate");
    assert_eq!(send(client().delete(uri(99))).await.status, 404);

    let reply = put(&(uri(99) + "/guests/mailer"), json!({})).await;
    assert_eq!(reply.status, 404);
}

#[test]
fn a_wrong_gateway_file_names_the_line_and_key() {
    let folder = tempfile::tempdir().unwrap();
    let good = std::fs::read_to_string(source("tests/python/gateway.toml")).unwrap();
    let check = |text: String, code| {
        let file = folder.path().join("g.toml");
        std::fs::write(&file, text).unwrap();
        let mut command = program("pavane");
        command.args(["gateway", "--manifest"]).arg(file);
        printed(command.output().unwrap(), code)
    };
    assert_eq!(
        check(format!("\u{feff}{}", good.replace('\n', "\r\n")), 0),
        check(good.clone(), 0)
    );

    let mistakes = [
        ("deadline = \"5m\"", "deadline = \"soon\""),
        ("deadline = \"5m\"", "deadline = \"5M\""),
        ("kind =", "knid ="),
        ("on = [\"names.reserved\"]", "on = [\"names.typo\"]"),
        ("complete = \"http:", "complete = \"ftp://user:hunter2@"),
    ];
    for (right, wrong) in mistakes {
        let line = good[..good.find(right).unwrap()].lines().count() + 1;
        let key = wrong.split(' ').next().unwrap();
        let error = check(good.replacen(right, wrong, 1), 1);
        assert!(
            error.contains(&format!("line {line}, key `{key}`")),
            "{error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_asyncapi_parser_accepts_the_shops_document() {
    let folder: PathBuf = pavane_dev::once(&pavane_dev::cache(), "asyncapi-parser-3", |folder| {
        std::fs::create_dir_all(folder)?;
        pavane_dev::run(
            "Installing @asyncapi/parser",
            Command::new("npm")
                .args([
                    "install",
                    "--ignore-scripts",
                    "--prefix",
                    ".",
                    "@asyncapi/parser@3",
                ])
                .current_dir(folder),
        )
    })
    .unwrap();
    let document = printed(program("shop").arg("asyncapi").output().unwrap(), 0);
    let script = "
        const { Parser } = require('@asyncapi/parser');
        new Parser().parse(process.argv[1]).then(({ document, diagnostics }) => {
            if (!document) return console.log(diagnostics);
            const message = document.channels().get('orders_placed').messages()[0];
            console.log(JSON.stringify(message.payload().required()));
        })";
    let parsed = Command::new("node")
        .args(["-e", script, &document])
        .current_dir(folder)
        .output();
    let required = printed(parsed.unwrap(), 0);
    assert_eq!(required.trim(), r#"["customer","country","lines"]"#);
}
