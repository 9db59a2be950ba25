//! The `OTEL_*` variables, and the names that standard dashboards look for.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::routing::post;
use pavane_dev::{Process, free_port};
use pavane_tests::system::System;
use pavane_tests::wait_until;
use pavane_tests::{eventually, http};
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use crate::support::{printed, without_certificates};

/// Runs `payments` with these variables, and makes a request that has a span.
async fn traced_service(system: &System, variables: &[(&str, &str)]) -> Process {
    let port = free_port().unwrap();
    let mut command = system.command("payments", port, 0);
    without_certificates(&mut command)
        .env("OTEL_BSP_SCHEDULE_DELAY", "50")
        .envs(variables.iter().copied());
    let process = Process::start(&mut command, &system.folder().join("payments.log")).unwrap();
    http::until(&format!("http://127.0.0.1:{port}/healthz"), |_| true).await;

    let reply = http::get(&format!("http://127.0.0.1:{port}/accounts/nobody")).await;
    assert_eq!(reply.status, 404);
    process
}

#[test]
fn a_variable_that_cannot_be_honoured_is_refused_by_name() {
    let system = System::on_sqlite();
    let refused = [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/dev/null"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "/dev/null"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s"),
        ("OTEL_PROPAGATORS", "tracecontext,baggage,b3"),
    ];
    for (name, value) in refused {
        let mut command = system.command("payments", 0, 0);
        command.env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://127.0.0.1:{}", free_port().unwrap()),
        );
        let said = printed(command.env(name, value).output().unwrap(), 1);
        assert!(said.contains(name), "{said}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn spans_reach_a_plain_collector_compressed() {
    let (exports, mut received) = tokio::sync::mpsc::unbounded_channel();
    let collect = async move |headers: HeaderMap, body: Bytes| {
        let _ = exports.send((headers, body));
    };
    let listener = pavane::web::listen("127.0.0.1:0").await.unwrap();
    let collector = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/v1/traces", post(collect))).into_future(),
    );

    let system = System::on_sqlite();
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("OTEL_PROPAGATORS", "baggage, tracecontext"),
    ];
    let _service = traced_service(&system, &variables).await;
    let (headers, body) = eventually("spans are exported", async || received.try_recv().ok()).await;
    assert_eq!(headers["content-encoding"], "gzip");

    let mut spans = Vec::new();
    flate2::read::GzDecoder::new(&body[..])
        .read_to_end(&mut spans)
        .unwrap();
    assert!(String::from_utf8_lossy(&spans).contains("GET /accounts/"));
}

#[tokio::test(flavor = "multi_thread")]
async fn spans_reach_a_collector_that_has_its_own_authority_and_wants_a_client_certificate() {
    pavane::install_tls_provider();
    let provider = CryptoProvider::get_default().unwrap();
    let system = System::on_sqlite();
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let certificate = system.folder().join("Certificate.pem");
    let key = system.folder().join("Key.pem");
    std::fs::write(&certificate, tls.cert.pem()).unwrap();
    std::fs::write(&key, tls.signing_key.serialize_pem()).unwrap();

    let mut trusted = RootCertStore::empty();
    trusted.add(tls.cert.der().clone()).unwrap();
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(trusted.into(), provider.clone())
                .build()
                .unwrap(),
        )
        .with_single_cert(
            vec![tls.cert.der().clone()],
            tls.signing_key.serialize_der().try_into().unwrap(),
        )
        .unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let collector = format!("https://{}/v1/traces", listener.local_addr().unwrap());
    let first_line = std::thread::spawn(move || {
        let mut stream = StreamOwned::new(
            ServerConnection::new(Arc::new(config)).unwrap(),
            listener.accept()?.0,
        );
        let mut line = String::new();
        BufReader::new(&mut stream).read_line(&mut line)?;
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")?;
        std::io::Result::Ok(line)
    });

    let variables = [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &*collector),
        (
            "OTEL_EXPORTER_OTLP_CERTIFICATE",
            certificate.to_str().unwrap(),
        ),
        (
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE",
            certificate.to_str().unwrap(),
        ),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", key.to_str().unwrap()),
    ];
    let _service = traced_service(&system, &variables).await;
    wait_until("the collector is called", async || first_line.is_finished()).await;
    assert_eq!(
        first_line.join().unwrap().unwrap(),
        "POST /v1/traces HTTP/1.1\r\n"
    );
}
