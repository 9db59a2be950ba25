//! Participants in Python, through the gateway and on NATS itself.

use std::path::PathBuf;
use std::process::Command;

use pavane_dev::{Process, free_port};
use pavane_tests::http::{self, client, put, send};
use pavane_tests::system::System;
use pavane_tests::{program, source};
use serde_json::json;

use crate::printed;

const SECRET: &str = "whsec_c2l4dGVlbi1ieXRlcy1vci1tb3Jl";

/// A virtual environment with the participants' requirements.
fn python(program: &str) -> Command {
    let requirements = source("tests/python/requirements.txt");
    let name = format!(
        "python-{}",
        &hex::encode(<sha2::Sha256 as sha2::Digest>::digest(
            std::fs::read(&requirements).unwrap()
        ))[..12]
    );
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
    printed(
        python("ruff")
            .args(["check", "--no-cache"])
            .output()
            .unwrap(),
        0,
    );
    printed(
        python("mypy")
            .args(["--strict", "--cache-dir=/dev/null", "."])
            .output()
            .unwrap(),
        0,
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn python_participants_commit_and_compensate_through_a_kill_of_the_gateway() {
    let (system, port, participant) = (
        System::new(1, false),
        free_port().unwrap(),
        free_port().unwrap(),
    );
    let (file, text) = (
        system.folder().join("gateway.toml"),
        std::fs::read_to_string(source("tests/python/gateway.toml")).unwrap(),
    );
    std::fs::write(
        &file,
        text.replace("8070", &port.to_string())
            .replace("9000", &participant.to_string()),
    )
    .unwrap();
    let start = |command: &mut Command, log: &str| {
        command
            .env("NATS_URL", system.nats_url())
            .env("PAVANE_DATA", system.folder());
        Process::start(command, &system.folder().join(log)).unwrap()
    };
    // The participant keeps its secret, while the gateway that is restarted has begun a rotation.
    let settled = [("PAVANE_GATEWAY_SECRET", SECRET)];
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
    let mut running = gateway(&settled).await;
    let _over_http = start(
        python("python")
            .args(["over_http.py", &participant.to_string()])
            .envs(settled),
        "http.log",
    );
    let native = start(
        python("python")
            .arg("native.py")
            .arg(system.folder().join("native.db")),
        "native.log",
    );

    let uri = |number: usize| format!("http://127.0.0.1:{port}/sagas/signup/user%20{number}");
    let request = |number: usize| json!({ "name": format!("user {number}"), "plan": (["free", "later", "taken", "unpaid"][number % 4]) });
    for number in 0..40 {
        assert_eq!(put(&uri(number), request(number)).await.0, 201);
        if number % 15 == 14 {
            running.kill();
            running = gateway(&rotating).await;
        }
    }
    for number in 0..40 {
        let (status, saga) = put(&(uri(number) + "?wait=60"), request(number)).await;
        let expected = [
            ("completed", None),
            ("completed", None),
            ("compensated", Some("names.taken")),
            ("compensated", Some("billing.refused")),
        ][number % 4];
        assert_eq!(
            (
                status,
                saga["status"].as_str(),
                saga["rejection"]["event"].as_str()
            ),
            (200, Some(expected.0), expected.1),
            "{}",
            native.log_tail()
        );
    }
    let kept = json!(Vec::from_iter(std::collections::BTreeSet::from_iter(
        (0..40)
            .filter(|number| number % 4 < 2)
            .map(|number| format!("user {number}"))
    )));
    http::until(&format!("http://127.0.0.1:{participant}/"), |state| {
        *state == json!({ "accounts": kept, "welcomed": kept, "drafts": [] })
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

    assert_eq!(
        [
            put(&uri(0), request(1)).await.0,
            send(client().delete(uri(0))).await.0,
            http::get(&uri(99)).await.0
        ],
        [409, 409, 404]
    );
    assert_eq!(
        put(&(uri(2) + "/guests/mailer"), json!({})).await.1["result"],
        "duplicate"
    );
    assert_eq!(send(client().delete(uri(99))).await.0, 404);
    assert_eq!(put(&(uri(99) + "/guests/mailer"), json!({})).await.0, 404);
}

#[test]
fn a_wrong_gateway_file_names_the_line_and_key() {
    let (folder, good) = (
        tempfile::tempdir().unwrap(),
        std::fs::read_to_string(source("tests/python/gateway.toml")).unwrap(),
    );
    let check = |text: String, code| {
        std::fs::write(folder.path().join("g.toml"), text).unwrap();
        printed(
            program("pavane")
                .args(["gateway", "--manifest"])
                .arg(folder.path().join("g.toml"))
                .output()
                .unwrap(),
            code,
        )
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
        let (line, key) = (
            good[..good.find(right).unwrap()].lines().count() + 1,
            wrong.split(' ').next().unwrap(),
        );
        let error = check(good.replacen(right, wrong, 1), 1);
        assert!(
            error.contains(&format!("line {line}, key `{key}`")) && !error.contains("hunter2"),
            "{error}"
        );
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
    let script = "new (require('@asyncapi/parser').Parser)().parse(process.argv[1]).then(({ document, diagnostics }) =>
        console.log(document ? JSON.stringify(document.channels().get('orders_placed').messages()[0].payload().required()) : diagnostics))";
    let required = printed(
        Command::new("node")
            .args(["-e", script, &document])
            .current_dir(folder)
            .output()
            .unwrap(),
        0,
    );
    assert_eq!(required.trim(), r#"["customer","country","lines"]"#);
}
