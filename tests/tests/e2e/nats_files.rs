//! The server configurations in `nats/`, filled in as a user would.

use std::net::TcpStream;
use std::process::Command;

use async_nats::ConnectOptions;
use pavane_dev::{NatsInstaller, Process, free_port};
use pavane_tests::source;

use crate::support::printed;

const PASSWORDS: [(&str, &str); 9] = [
    ("admin", "12345678"),
    ("orders", "a;b"),
    ("inventory", "a,b"),
    ("payments", "$HOME"),
    ("shipping", "true"),
    ("notifications", r#"it's "x" \n\"#),
    ("customers", " a #b} "),
    ("analytics", "10kb"),
    ("tracker", "pässwörd"),
];

fn start_script(file: &str, data: &std::path::Path, port: u16) -> Command {
    let server = NatsInstaller::default().find().unwrap();
    let path = format!(
        "{}:{}",
        server.parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut command = Command::new(source("nats/start"));
    command
        .arg(source(file))
        .args(["-p", &port.to_string()])
        .env("PATH", path)
        .env("NATS_DATA", data.join("a b"));
    command.envs(
        PASSWORDS.map(|(user, password)| (format!("{}_PASSWORD", user.to_uppercase()), password)),
    );
    command
}

#[tokio::test]
async fn any_password_is_taken_as_it_is_and_an_empty_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let port = free_port().unwrap();
    let mut command = start_script("nats/secured.conf", folder.path(), port);
    let mut server = Process::start(&mut command, &folder.path().join("log")).unwrap();
    server
        .wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok())
        .unwrap();
    let log_in = async |user: &str, password: &str| {
        ConnectOptions::with_user_and_password(user.into(), password.into())
            .connect(format!("127.0.0.1:{port}"))
            .await
    };
    for (user, password) in PASSWORDS {
        assert!(log_in(user, password).await.is_ok(), "{password}");
    }
    assert!(log_in("orders", "a").await.is_err());

    let mut command = start_script("nats/secured.conf", folder.path(), port);
    let output = printed(command.env("ORDERS_PASSWORD", "").output().unwrap(), 1);
    assert!(output.contains("ORDERS_PASSWORD"));
}

#[test]
fn a_cluster_node_takes_clients_on_the_host_that_it_is_given() {
    let folder = tempfile::tempdir().unwrap();
    let port = free_port().unwrap();
    let route = format!("127.0.0.1:{}", free_port().unwrap());
    let mut command = start_script("nats/cluster.conf", folder.path(), port);
    command
        .env("NATS_NAME", "1")
        .env("NATS_HOST", "localhost")
        .env("NATS_CLUSTER_LISTEN", &route);
    command
        .envs([1, 2, 3].map(|number| (format!("NATS_ROUTE_{number}"), format!("nats://{route}"))));
    let log = folder.path().join("log");
    let mut server = Process::start(&mut command, &log).unwrap();
    let listening = format!("client connections on localhost:{port}");
    server
        .wait_until(|| std::fs::read_to_string(&log).unwrap().contains(&listening))
        .unwrap();
}
