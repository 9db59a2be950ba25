//! The limits of `pavane::web`'s server.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::Request;
use axum::routing::{any, get};
use pavane::{CancellationToken, Error, HttpLimits, web};
use pavane_dev::{Process, free_port};
use pavane_tests::http::Reply;
use pavane_tests::http::{self, client, send};
use pavane_tests::system::System;
use pavane_tests::wait_until;
use pavane_tests::{eventually, program};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

const HALF_A_HEAD: &str = "PUT /size HTTP/1.1\r\nhost: localhost\r\n";
const KIB: usize = 1 << 10;
/// Longer than any test.
const NEVER: Duration = Duration::from_secs(3600);

struct Server {
    address: SocketAddr,
    /// How many requests have reached `/held` or `/stream`.
    arrived: Arc<AtomicUsize>,
    /// Cancelling this lets those requests finish.
    release: CancellationToken,
}

impl Server {
    async fn start(change: impl FnOnce(&mut HttpLimits)) -> Self {
        let mut limits = HttpLimits::default();
        limits.read_timeout = NEVER;
        limits.idle_timeout = NEVER;
        change(&mut limits);
        let arrived = Arc::new(AtomicUsize::new(0));
        let release = CancellationToken::new();
        let count = arrived.clone();
        let released = release.clone();
        let held = async move || {
            count.fetch_add(1, Ordering::SeqCst);
            released.cancelled().await;
            "7"
        };
        let stream = {
            let held = held.clone();
            async move || {
                Body::from_stream(futures_util::stream::once(async move {
                    Ok::<_, Infallible>(held().await)
                }))
            }
        };
        let busy = Error::Busy {
            cause: "too many sagas are open".into(),
            retry_after: Duration::from_secs(4),
        };
        let routes = Router::new()
            .route("/held", any(held))
            .route("/stream", get(stream))
            .route("/size", any(async |body: Bytes| body.len().to_string()))
            .route("/huge", any(async || vec![b' '; 32 * KIB * KIB]))
            .route("/busy", get(async move || busy))
            .merge(web::probes(Vec::new()));
        let listener = web::listen("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(web::serve_within(
            listener,
            routes,
            limits,
            CancellationToken::new(),
        ));
        Self {
            address,
            arrived,
            release,
        }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    async fn connect(&self, first_bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        socket.write_all(first_bytes.as_bytes()).await.unwrap();
        socket
    }

    async fn connect_http2(
        &self,
    ) -> (
        h2::client::SendRequest<Bytes>,
        JoinHandle<Result<(), h2::Error>>,
    ) {
        let (requests, connection) = h2::client::handshake(self.connect("").await).await.unwrap();
        (requests, tokio::spawn(connection))
    }

    /// Sends a request in the background, and returns once it has reached its route.
    async fn hold(&self, request: reqwest::RequestBuilder) -> JoinHandle<Reply> {
        let before = self.arrived.load(Ordering::SeqCst);
        let answer = tokio::spawn(send(request));
        self.wait_for_arrivals(before + 1).await;
        answer
    }

    async fn wait_for_arrivals(&self, count: usize) {
        wait_until("the request arrives", async || {
            self.arrived.load(Ordering::SeqCst) == count
        })
        .await
    }
}

async fn within_a_minute<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future)
        .await
        .expect("it did not happen within a minute")
}

/// All that the server sends until it closes the connection.
async fn read_until_closed(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = within_a_minute(socket.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into()
}

/// A 200 whose body is this number.
fn ok(number: usize) -> Reply {
    Reply {
        status: 200,
        body: json!(number),
    }
}

async fn assert_busy(request: reqwest::RequestBuilder, cause: &str) {
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 503);
    assert!(response.headers().contains_key("retry-after"));

    let body: Value = response.json().await.unwrap();
    assert!(body["error"].as_str().unwrap().contains(cause), "{body}");
}

#[tokio::test]
async fn a_client_that_never_finishes_its_head_is_dropped() {
    let server = Server::start(|limits| limits.read_timeout = Duration::from_millis(300)).await;
    for first_bytes in ["", HALF_A_HEAD] {
        assert_eq!(
            read_until_closed(server.connect(first_bytes).await).await,
            ""
        );
    }
    let half_a_preface = read_until_closed(server.connect("PRI * HTTP/2").await).await;
    assert!(
        half_a_preface.is_empty() || half_a_preface.starts_with("HTTP/1.1 400"),
        "{half_a_preface}"
    );

    let (_requests, connection) = server.connect_http2().await;
    let _closed = within_a_minute(connection).await.unwrap();
}

#[tokio::test]
async fn a_client_that_stalls_in_a_later_head_is_dropped() {
    let server = Server::start(|limits| limits.idle_timeout = Duration::from_millis(300)).await;
    let socket = server
        .connect(&format!("{HALF_A_HEAD}\r\n{HALF_A_HEAD}"))
        .await;
    let answers = read_until_closed(socket).await;
    assert_eq!(answers.matches("HTTP/1.1 200").count(), 1);
}

#[tokio::test]
async fn a_body_that_stalls_gets_a_408() {
    let server = Server::start(|limits| limits.read_timeout = Duration::from_secs(2)).await;
    let socket = server
        .connect(&format!("{HALF_A_HEAD}content-length: 9\r\n\r\nhalf"))
        .await;
    let (mut requests, _connection) = server.connect_http2().await;
    let (response, _body) = requests
        .send_request(Request::put(server.url("/size")).body(()).unwrap(), false)
        .unwrap();
    assert_eq!(within_a_minute(response).await.unwrap().status(), 408);

    let answer = read_until_closed(socket).await;
    assert!(answer.starts_with("HTTP/1.1 408"), "{answer}");
    assert!(answer.contains("retry-after: 1"), "{answer}");
    assert!(
        answer.ends_with(r#"{"error":"the body did not arrive within 2s"}"#),
        "{answer}"
    );
}

#[tokio::test]
async fn long_polls_and_streams_outlast_the_timeouts() {
    let server = Server::start(|limits| {
        limits.read_timeout = Duration::from_secs(2);
        limits.idle_timeout = Duration::from_millis(100);
    })
    .await;
    let poll = server
        .hold(client().put(server.url("/held")).body("{}"))
        .await;
    let stream = server.hold(client().get(server.url("/stream"))).await;

    // By the time that a later connection has timed out, these two would have as well.
    read_until_closed(server.connect("").await).await;
    server.release.cancel();
    assert_eq!(poll.await.unwrap(), ok(7));
    assert_eq!(stream.await.unwrap(), ok(7));
}

#[tokio::test]
async fn past_the_limit_on_connections_a_request_is_refused_and_a_probe_is_answered() {
    let server = Server::start(|limits| limits.max_connections = 2).await;
    let poll = server.hold(client().get(server.url("/held"))).await;
    let stream = server.hold(client().get(server.url("/stream"))).await;
    assert_busy(
        client().put(server.url("/size")).body(vec![0; 900 * KIB]),
        "2 connections",
    )
    .await;
    assert_eq!(http::get(&server.url("/livez")).await.status, 200);

    server.release.cancel();
    assert_eq!(poll.await.unwrap().status, 200);
    assert_eq!(stream.await.unwrap().status, 200);
    http::until(&server.url("/size"), |size| size == 0).await;
}

#[tokio::test]
async fn an_idle_connection_makes_room_for_a_request() {
    let server = Server::start(|limits| limits.max_connections = 2).await;
    let poll = server.hold(client().get(server.url("/held"))).await;
    let idle = server.connect(HALF_A_HEAD).await;
    http::until(&server.url("/size"), |size| size == 0).await;
    assert_eq!(read_until_closed(idle).await, "");

    server.release.cancel();
    assert_eq!(poll.await.unwrap().status, 200);
}

#[tokio::test]
async fn one_http2_connection_cannot_pass_the_limit_on_requests() {
    let server = Server::start(|limits| limits.max_connections = 2).await;
    let (mut requests, _connection) = server.connect_http2().await;
    let mut ask = || {
        requests
            .send_request(Request::get(server.url("/held")).body(()).unwrap(), true)
            .unwrap()
            .0
    };
    let held = [ask(), ask()];
    server.wait_for_arrivals(2).await;
    assert_eq!(within_a_minute(ask()).await.unwrap().status(), 503);

    server.release.cancel();
    for response in held {
        assert_eq!(within_a_minute(response).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn past_the_limit_on_bytes_large_requests_are_refused_and_small_ones_served() {
    let server = Server::start(|limits| limits.max_bytes = 1000 * KIB).await;
    let put = |path, size| client().put(server.url(path)).body(vec![0; size]);
    let _announced_only = server
        .connect(&format!("{HALF_A_HEAD}content-length: 900000\r\n\r\n"))
        .await;
    let held = server.hold(put("/held", 1000 * KIB)).await;
    assert_busy(put("/size", 900 * KIB), "1024000 bytes").await;
    assert_eq!(send(put("/size", KIB)).await, ok(KIB));
    assert_eq!(send(put("/size", 1001 * KIB)).await.status, 413);

    server.release.cancel();
    held.await.unwrap();
    assert_eq!(send(put("/size", 900 * KIB)).await, ok(900 * KIB));
}

#[tokio::test]
async fn an_answer_that_is_not_taken_holds_its_room_and_only_reads_are_refused_for_that() {
    let server = Server::start(|limits| limits.max_bytes = 1000 * KIB).await;
    let mut stalled = server
        .connect("GET /huge HTTP/1.1\r\nhost: localhost\r\n\r\n")
        .await;
    within_a_minute(stalled.read_u8()).await.unwrap();
    assert_busy(client().get(server.url("/huge")), "bytes in flight").await;
    let write = client().post(server.url("/huge")).send().await.unwrap();
    assert_eq!(write.status(), 200);

    drop(stalled);
    let whole = eventually("there is room", async || {
        let response = client().get(server.url("/huge")).send().await.ok()?;
        response.error_for_status().ok()?.bytes().await.ok()
    });
    assert_eq!(whole.await.len(), 32 * KIB * KIB);
}

#[tokio::test]
async fn a_client_that_never_takes_its_answer_is_dropped() {
    let server = Server::start(|limits| {
        limits.read_timeout = Duration::from_secs(2);
        limits.max_bytes = 1000 * KIB;
    })
    .await;
    let mut stalled = server
        .connect("GET /huge HTTP/1.1\r\nhost: localhost\r\n\r\n")
        .await;
    within_a_minute(stalled.read_u8()).await.unwrap();
    let has_room = async || {
        client()
            .get(server.url("/huge"))
            .send()
            .await
            .ok()?
            .error_for_status()
            .ok()
    };
    eventually("its room is free", has_room).await;
    assert!(read_until_closed(stalled).await.len() < 32 * KIB * KIB);
}

#[tokio::test]
async fn a_busy_service_says_why_and_when_to_come_back() {
    let server = Server::start(|_| {}).await;
    assert_busy(client().get(server.url("/busy")), "too many sagas are open").await;
    let response = client().get(server.url("/busy")).send().await.unwrap();
    assert_eq!(response.headers()["retry-after"], "4");
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_clients_cannot_use_up_the_files_of_the_process() {
    let system = System::on_sqlite();
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"ulimit -n 200 && exec "$@""#, "sh"])
        .arg(program("shop").get_program());
    command.args([
        "--only",
        "payments",
        "--no-traffic",
        "--http",
        &address,
        "--nats",
        &system.nats_url(),
        "--data",
    ]);
    command
        .arg(system.folder())
        .env_clear()
        .env("PAVANE_HTTP_READ_TIMEOUT", "1h");
    let shop = Process::start(&mut command, &system.folder().join("shop.log")).unwrap();
    http::until(&format!("http://{address}/healthz"), |_| true).await;

    let mut idle = Vec::new();
    for _ in 0..220 {
        let mut socket = TcpStream::connect(&address).await.unwrap();
        let _ = socket.write_all(HALF_A_HEAD.as_bytes()).await;
        idle.push(socket);
    }
    let account = format!("http://{address}/accounts/ada");
    wait_until("a request is served", async || {
        let reply = http::put(&account, json!({ "balance_cents": 5 })).await;
        reply.status == 200
    })
    .await;
    assert!(
        shop.log_tail().contains("takes 66 connections"),
        "{}",
        shop.log_tail()
    );
    assert!(
        !shop.log_tail().contains("Too many open files"),
        "{}",
        shop.log_tail()
    );
}
