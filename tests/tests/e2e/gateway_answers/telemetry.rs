//! The gateway's traces and metrics, and the certificates that the command needs.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn trace_context_and_baggage_reach_participants_with_or_without_a_tracer() {
    let trace = "a".repeat(32);
    for is_disabled in ["false", "true"] {
        let gateway = Gateway::start_with(&[("OTEL_SDK_DISABLED", is_disabled)]).await;
        let request = client().put(gateway.saga("relay/r?wait=60")).body("{}");
        let request = request.header("traceparent", format!("00-{trace}-{}-01", "b".repeat(16)));
        let request = request
            .header("tracestate", "z=1")
            .header("tracestate", "a=2");
        let request = request
            .header("baggage", "token=YQ==;ttl=5")
            .header("baggage", "share=5%25");
        assert_eq!(send(request).await.body["status"], "completed");
        let headers = gateway.calls.lock().pop().unwrap().headers;
        assert!(headers["traceparent"].to_str().unwrap().contains(&trace));
        assert_eq!(headers["tracestate"], "z=1,a=2");
        assert_eq!(headers["baggage"], "token=YQ==;ttl=5,share=5%25");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_follow_the_messaging_conventions_and_count_refusals() {
    let gateway = Gateway::start_with(&[("PAVANE_HTTP_MAX_BYTES", "20kB")]).await;
    let reply = put(&gateway.saga("job/large"), json!("x".repeat(20_000))).await;
    assert_eq!(reply.status, 413);

    let reply = put(&gateway.saga("job/fails-once?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "completed");

    let reply = put(&gateway.saga("relay/r?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "completed");

    let nats = r#"messaging_system="nats""#;

    // Each series is given as the parts that one line must contain.
    let expected: [&[&str]; 4] = [
        &[
            "messaging_client_sent_messages_total{",
            nats,
            r#"messaging_operation_name="send""#,
        ],
        &[
            "messaging_client_consumed_messages_total{",
            nats,
            r#"messaging_operation_name="receive""#,
        ],
        &[
            "messaging_process_duration_seconds_count{",
            nats,
            r#"messaging_operation_name="process""#,
            "error_type=",
        ],
        &["pavane_http_refused_total{", r#"reason="too_large""#],
    ];
    let metrics = eventually("each series is there", async || {
        let metrics = http::get_text(&format!("{}/metrics", gateway.url)).await?;
        for parts in expected {
            metrics
                .lines()
                .find(|line| parts.iter().all(|part| line.contains(part)))?;
        }
        Some(metrics)
    })
    .await;
    assert!(
        !metrics
            .lines()
            .any(|line| line.contains(r#"outcome="ok""#) && line.contains("error_type"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_needs_ca_certificates_only_for_https() {
    let mut system = System::on_sqlite();
    system.add(["tracker"]).await;
    let list = |url: String| {
        without_certificates(program("pavane").args(["sagas", "list"]))
            .env("PAVANE_TRACKER_URL", url)
            .output()
            .unwrap()
    };
    printed(list(system.url("tracker", "")), 0);
    let refused = list(system.url("tracker", "").replace("http:", "https:"));
    assert!(!refused.status.success());
    assert!(String::from_utf8_lossy(&refused.stderr).contains("CA certificates"));
}
