//! The tracker builds its picture from the stream alone, and a saga's spans form one trace.

use super::*;

/// The index of the replica that runs the tracker.
const TRACKER: usize = 1;

/// Starts the tracker, reads all that it says of the 60 orders, and kills it again.
async fn what_the_tracker_shows(shop: &mut System) -> Vec<Value> {
    shop.launch(TRACKER);
    let all_are_settled = |page: &Value| match page["sagas"].as_array() {
        Some(sagas) => sagas.len() == 60 && sagas.iter().all(|saga| saga["ended"].is_string()),
        None => false,
    };
    let list = http::until(&shop.url("tracker", "/api/sagas"), all_are_settled).await;

    let mut paths: Vec<String> = (0..60)
        .map(|number| format!("/api/sagas/checkout/order-{number}"))
        .collect();
    paths.push("/api/sagas?q=customer-1&since=1h".into());
    paths.push("/api/parked".into());

    let mut answers = vec![list];
    for path in paths {
        answers.push(http::until(&shop.url("tracker", &path), |_| true).await);
    }
    shop.kill(TRACKER);
    answers
}

#[tokio::test(flavor = "multi_thread")]
async fn sagas_settle_without_the_tracker_and_it_rebuilds_the_same_picture_on_either_database() {
    let mut shop = System::on_sqlite();
    shop.add([CHECKOUT.join(",").as_str(), "tracker"]).await;
    books::seed(&shop).await;
    let load = Load::start(&shop, 60, 4, 30.0);
    load.advance(30).await;
    shop.kill(TRACKER);
    books::check(&shop, load.end_at(60).await).await;

    let first = what_the_tracker_shows(&mut shop).await;
    std::fs::remove_dir_all(shop.folder().join("tracker")).unwrap();
    assert!(what_the_tracker_shows(&mut shop).await == first);

    shop.postgres = Some(pavane_dev::Postgres::start().unwrap());
    assert!(what_the_tracker_shows(&mut shop).await == first);

    // An export can be imported elsewhere, and comes out the same.
    let export = printed(shop.pavane(&["export"]), 0);
    let file = shop.folder().join("export.jsonl");
    std::fs::write(&file, format!("\u{feff}{}", export.replace('\n', "\r\n"))).unwrap();
    assert!(printed(shop.pavane(&["import", file.to_str().unwrap()]), 1).contains("not empty"));

    shop.set_variable("PAVANE_NAMESPACE", "copy");
    printed(shop.pavane(&["import", file.to_str().unwrap()]), 0);
    shop.postgres = None;
    std::fs::remove_dir_all(shop.folder().join("tracker")).unwrap();
    assert!(what_the_tracker_shows(&mut shop).await == first);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compensated_saga_is_one_connected_trace_across_four_processes() {
    let mut shop = System::on_sqlite();
    let jaeger = Jaeger::start(&Jaeger::install().unwrap(), &shop.folder()).unwrap();
    let collector = jaeger.collector_url() + "/v1/traces";
    shop.set_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector);
    shop.set_variable("OTEL_BSP_SCHEDULE_DELAY", "100");
    shop.add(CHECKOUT.into_iter().chain(["tracker"])).await;
    books::seed(&shop).await;
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let caller = "b7ad6b7169203331";
    for (id, parent) in [
        ("traced", format!("00-{trace}-{caller}-01")),
        ("unsampled", format!("00-{}-{caller}-00", "1".repeat(32))),
    ] {
        let request = client()
            .put(shop.url("orders", &format!("/orders/{id}?wait=60")))
            .json(&checkout("customer-0", "AQ", "sku-0", 1));
        let reply = send(
            request
                .header("traceparent", &parent)
                .header("tracestate", "a=b")
                .header("baggage", "tenant=7"),
        )
        .await;
        assert_eq!(reply.body["reason"], "address_refused");
        for line in printed(shop.pavane(&["export", "--saga", id]), 0).lines() {
            let headers = &serde_json::from_str::<Value>(line).unwrap()["headers"];
            let sent = headers["traceparent"].as_str().unwrap();
            // The trace's id and the flags stay the same. Only the span's id between them changes.
            assert_eq!(&sent[..35], &parent[..35]);
            assert_eq!(&sent[52..], &parent[52..]);
            assert_eq!(headers["tracestate"], json!("a=b"));
            assert_eq!(headers["baggage"], json!("tenant=7"));
        }
    }

    // The trace has eight spans: the request, four steps and three compensations.
    let found = http::until(&format!("{}/api/traces/{trace}", jaeger.url()), |found| {
        found["data"][0]["spans"][7].is_object()
    })
    .await;
    let spans = found["data"][0]["spans"].as_array().unwrap();
    for span in spans {
        let parent = &span["references"][0]["spanID"];
        assert!(
            parent == caller || spans.iter().any(|other| other["spanID"] == *parent),
            "{span}"
        );
    }

    let services = found["data"][0]["processes"]
        .as_object()
        .unwrap()
        .values()
        .map(|process| process["serviceName"].as_str().unwrap());
    assert_eq!(services.collect::<BTreeSet<_>>(), CHECKOUT.into());
    http::until(&shop.url("tracker", "/api/sagas/checkout/traced"), |saga| {
        saga["trace_id"] == trace
    })
    .await;
}
