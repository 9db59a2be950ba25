//! Poolers in front of PostgreSQL: PgBouncer, and one that resets each connection between transactions.

use std::path::PathBuf;
use std::process::Command;

use pavane_dev::{Postgres, Process, apt_get, free_port};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

fn url_at(port: u16) -> String {
    format!("postgres://pavane@127.0.0.1:{port}/postgres")
}

/// PgBouncer with its default settings, apart from its mode.
pub struct PgBouncer {
    pub url: String,
    _process: Process,
    _folder: TempDir,
}

fn pgbouncer() -> PathBuf {
    let find = || {
        which::which("pgbouncer")
            .or_else(|_| which::which("/usr/sbin/pgbouncer"))
            .ok()
    };
    if find().is_none() {
        apt_get(&["pgbouncer"]).unwrap();
    }
    find().expect("install PgBouncer, and put it on PATH")
}

impl PgBouncer {
    pub fn start(server: &Postgres, mode: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port().unwrap();
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=pavane\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = {mode}\n",
            server.port()
        );
        // It runs as the server's user, who may read this folder.
        let file = server.folder().join(format!("pgbouncer-{port}.ini"));
        std::fs::write(&file, settings).unwrap();
        let mut command: Command = server.program(pgbouncer().to_str().unwrap());
        let mut process =
            Process::start(command.arg(file), &folder.path().join("pgbouncer.log")).unwrap();
        process
            .wait_until(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
            .unwrap();
        Self {
            url: url_at(port),
            _process: process,
            _folder: folder,
        }
    }

    /// Since 1.24 it keeps its clients' prepared statements by default, also in transaction mode.
    pub fn keeps_prepared_statements() -> bool {
        let output = Command::new(pgbouncer()).arg("--version").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let mut numbers = text
            .split([' ', '.'])
            .filter_map(|word| word.parse::<u32>().ok());
        (numbers.next(), numbers.next()) >= (Some(1), Some(24))
    }
}

/// Stands for a pooler in transaction mode that keeps prepared statements and nothing else. Returns its URL.
pub async fn resetting(server: &Postgres) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = url_at(listener.local_addr().unwrap().port()) + "?sslmode=disable";
    let port = server.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, port));
        }
    });
    url
}

const QUERY: u8 = b'Q';
const SYNC: u8 = b'S';
const READY_FOR_QUERY: u8 = b'Z';
const OUTSIDE_TRANSACTION: u8 = b'I';

/// Passes on one request and its whole answer at a time.
async fn relay(client: TcpStream, port: u16) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut client, mut server) = (BufReader::new(client), BufReader::new(server));
    // Only the first message has no type.
    let mut request = read_body(&mut client).await?;
    loop {
        server.write_all(&request).await?;
        let answer = read_until(&mut server, &[READY_FOR_QUERY]).await?;
        if answer.last() == Some(&OUTSIDE_TRANSACTION) {
            let reset = b"RESET ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_advisory_unlock_all()\0";
            server
                .write_all(&[&[QUERY][..], &(reset.len() as u32 + 4).to_be_bytes(), reset].concat())
                .await?;
            read_until(&mut server, &[READY_FOR_QUERY]).await?;
        }
        client.write_all(&answer).await?;
        request = read_until(&mut client, &[QUERY, SYNC]).await?;
    }
}

/// The messages up to and including the first of one of these types.
async fn read_until(from: &mut BufReader<TcpStream>, last: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut messages = Vec::new();
    loop {
        let kind = from.read_u8().await?;
        messages.push(kind);
        messages.extend(read_body(from).await?);
        if last.contains(&kind) {
            return Ok(messages);
        }
    }
}

/// A message's length, which counts itself, and its contents.
async fn read_body(from: &mut BufReader<TcpStream>) -> std::io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut body = length.to_be_bytes().to_vec();
    body.resize(length as usize, 0);
    from.read_exact(&mut body[4..]).await?;
    Ok(body)
}
