//! How the gateway reads a participant's answer, and what it tells callers.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn only_a_422_that_says_so_is_a_rejection() {
    let gateway = Gateway::start().await;
    let saga = put(&gateway.saga("job/rejects?wait=60"), json!({}))
        .await
        .body;
    assert_eq!(saga["status"], json!("compensated"));
    assert_eq!(saga["rejection"]["event"], json!("job.refused"));

    for (id, cause) in [
        ("fails-validation", "Pavane-Outcome: rejected"),
        ("contradicts", "must have the status 422"),
    ] {
        let uri = gateway.saga(&format!("job/{id}"));
        assert_eq!(put(&uri, json!({})).await.status, 201);
        let parked = gateway.parked(id).await;
        assert!(parked.contains(cause), "{parked}");
        assert!(parked.contains("job.asked"), "{parked}");
        assert_eq!(http::get(&uri).await.body["status"], "running");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_is_a_repeat_however_it_is_spelled() {
    let gateway = Gateway::start().await;
    let bodies = [
        (r#"{"to":"é","cents":500,"wei":100000000000000000001}"#, 201),
        (
            r#"{ "wei": 100000000000000000001, "cents": 5.0e2, "to": "\u00e9" }"#,
            200,
        ),
        (r#"{"to":"é","cents":500,"wei":100000000000000000002}"#, 409),
    ];
    for (body, status) in bodies {
        let reply = send(client().put(gateway.saga("job/j")).body(body)).await;
        assert_eq!(reply.status, status, "{body}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_callback_and_a_cancel_are_told_what_became_of_them() {
    let gateway = Gateway::start().await;
    assert_eq!(put(&gateway.saga("job/later"), json!({})).await.status, 201);

    let call = eventually("the participant is called", async || {
        gateway.calls.lock().pop()
    })
    .await;
    let callback = serde_json::from_str::<Value>(&call.body).unwrap()["callback"]
        .as_str()
        .unwrap()
        .to_owned();
    let other_run = format!(
        "{}?run={}",
        callback.split_once('?').unwrap().0,
        uuid::Uuid::now_v7()
    );

    // Each callback has a URL and an outcome, and the status and result that it must get.
    let results = [
        (&callback, "succeeded", 200, "accepted"),
        (&callback, "succeeded", 200, "duplicate"),
        (&callback, "rejected", 409, "conflict"),
        (&other_run, "succeeded", 202, "unknown"),
    ];
    for (uri, outcome, status, result) in results {
        let answer = put(uri, json!({ outcome: {} })).await;
        assert_eq!(answer.status, status, "{answer:?}");
        assert_eq!(answer.body["result"].as_str(), Some(result), "{answer:?}");
    }
    for (id, status, cancellation) in [("later", 409, "too_late"), ("never", 404, "unknown")] {
        let answer = send(client().delete(gateway.saga(&format!("job/{id}")))).await;
        assert_eq!(answer.status, status, "{answer:?}");
        assert_eq!(
            answer.body["cancellation"].as_str(),
            Some(cancellation),
            "{answer:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_that_comes_after_an_abort_is_too_late() {
    let gateway = Gateway::start().await;
    let reply = put(&gateway.saga("job/rejects?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "compensated");

    let Reply {
        status,
        body: answer,
    } = put(&gateway.saga("job/rejects/guests/mailer"), json!({})).await;
    assert_eq!(status, 409);
    assert_eq!(answer["result"].as_str(), Some("too_late"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_ok_is_a_success_and_json_is_passed_on_byte_for_byte() {
    let gateway = Gateway::start().await;
    let reply = put(&gateway.saga("relay/plain?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "completed");

    let second = gateway.calls.lock().pop().unwrap().body;
    assert!(
        second.contains(r#""relay.passed":{"text":"OK"}"#),
        "{second}"
    );

    let deep = format!("{}{}", "[".repeat(127), "]".repeat(127));
    for (id, request) in [("odd", ODD_JSON), ("deep", &deep)] {
        gateway.calls.lock().clear();
        let saga = send(
            client()
                .put(gateway.saga(&format!("relay/{id}?wait=60")))
                .body(request.to_owned()),
        )
        .await
        .body;
        assert_eq!(saga["status"], "completed", "{saga}");
        let calls = gateway.calls.lock();
        assert!(calls[0].body.contains(request), "{}", calls[1].body);
        assert!(calls[1].body.contains(ODD_JSON), "{}", calls[1].body);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_after_is_waited_for_and_uses_no_attempt() {
    let gateway = Gateway::start().await;
    let reply = put(&gateway.saga("relay/limited?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "completed");

    let calls = gateway.calls.lock();
    assert_eq!(calls[0].body, calls[1].body);
    assert!(calls[1].at - calls[0].at >= Duration::from_millis(900));
}

#[tokio::test(flavor = "multi_thread")]
async fn during_a_rotation_each_call_has_two_signatures() {
    let gateway =
        Gateway::start_with(&[("PAVANE_GATEWAY_PREVIOUS_SECRET", "the secret of last year")]).await;
    let reply = put(&gateway.saga("job/j?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "completed");

    let call = gateway.calls.lock().pop().unwrap();
    let signatures: Vec<_> = call.headers["webhook-signature"]
        .to_str()
        .unwrap()
        .split(' ')
        .collect();
    assert!(signatures.len() == 2, "{signatures:?}");
    assert!(signatures[0] != signatures[1], "{signatures:?}");
}
