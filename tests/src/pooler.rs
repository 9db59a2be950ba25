//! Connection poolers to put in front of PostgreSQL: PgBouncer, and a small one that resets each
//! connection between transactions.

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

/// Finds PgBouncer, and installs it first if it is missing.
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
            "[databases]\n\
             postgres = host=127.0.0.1 port={} user=pavane\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {port}\n\
             unix_socket_dir =\n\
             auth_type = any\n\
             pool_mode = {mode}\n",
            server.port()
        );

        // PgBouncer runs as PostgreSQL's user, who may read the server's folder.
        let file = server.folder().join(format!("pgbouncer-{port}.ini"));
        std::fs::write(&file, settings).unwrap();

        let mut command = server.program(pgbouncer().to_str().unwrap());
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

    /// Whether it keeps its clients' prepared statements in transaction mode. It does so by default
    /// since version 1.24.
    pub fn keeps_prepared_statements() -> bool {
        let output = Command::new(pgbouncer()).arg("--version").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let major_and_minor: Vec<u32> = text
            .split([' ', '.'])
            .filter_map(|word| word.parse().ok())
            .take(2)
            .collect();
        major_and_minor >= vec![1, 24]
    }
}

/// Starts a stand-in for a pooler in transaction mode, and returns its URL. After each transaction
/// it resets all of the session's state except the prepared statements.
pub async fn start_resetting(server: &Postgres) -> String {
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

// Message types of PostgreSQL's wire protocol.
const QUERY: u8 = b'Q';
const SYNC: u8 = b'S';
const READY_FOR_QUERY: u8 = b'Z';

/// The last byte of a `READY_FOR_QUERY` message when no transaction is open.
const OUTSIDE_TRANSACTION: u8 = b'I';

const RESET_SESSION: &str = "RESET ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_advisory_unlock_all()";

/// Passes on one request and its whole answer at a time.
async fn relay(client: TcpStream, port: u16) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut client = BufReader::new(client);
    let mut server = BufReader::new(server);

    // The startup message is the only one that has no type.
    let mut request = read_body(&mut client).await?;
    loop {
        server.write_all(&request).await?;
        let answer = read_until(&mut server, &[READY_FOR_QUERY]).await?;
        if answer.last() == Some(&OUTSIDE_TRANSACTION) {
            server.write_all(&query_message(RESET_SESSION)).await?;
            read_until(&mut server, &[READY_FOR_QUERY]).await?;
        }
        client.write_all(&answer).await?;
        request = read_until(&mut client, &[QUERY, SYNC]).await?;
    }
}

fn query_message(sql: &str) -> Vec<u8> {
    // The length counts its own four bytes, and the zero byte that ends the text.
    let length = sql.len() as u32 + 5;

    let mut message = vec![QUERY];
    message.extend(length.to_be_bytes());
    message.extend(sql.as_bytes());
    message.push(0);
    message
}

/// Reads messages up to and including the first of one of these types.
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

/// Reads a message's length, which counts itself, and its contents.
async fn read_body(from: &mut BufReader<TcpStream>) -> std::io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut body = length.to_be_bytes().to_vec();
    body.resize(length as usize, 0);
    from.read_exact(&mut body[4..]).await?;
    Ok(body)
}
