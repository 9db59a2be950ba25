//! The tracker, its pages in Chromium, the `pavane` command, and traces in Jaeger.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pavane::prelude::*;
use pavane_dev::{Jaeger, Process, free_port};
use pavane_tests::books::{self, Load};
use pavane_tests::http::{self, client, get, send};
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::{eventually, program};
use serde_json::{Value, json};

use crate::{checkout, printed};

#[tokio::test(flavor = "multi_thread")]
async fn sagas_settle_without_the_tracker_and_it_rebuilds_the_same_picture_on_either_database() {
    let mut shop = System::new(1, false);
    shop.add([CHECKOUT.join(",").as_str(), "tracker"]).await;
    books::seed(&shop).await;
    let load = Load::start(&shop, 60, 4, 30.0);
    load.advance(30).await;
    shop.kill(1);
    books::check(&shop, load.end_at(60).await).await;

    let picture = async |shop: &mut System| {
        shop.launch(1);
        let has_ended = |page: &Value| {
            page["sagas"].as_array().is_some_and(|sagas| {
                sagas.len() == 60 && sagas.iter().all(|saga| saga["ended"].is_string())
            })
        };
        let mut answers = vec![http::until(&shop.url("tracker", "/api/sagas"), has_ended).await];
        for path in (0..60)
            .map(|number| format!("/api/sagas/checkout/order-{number}"))
            .chain([
                "/api/sagas?q=customer-1&since=1h".into(),
                "/api/parked".into(),
            ])
        {
            answers.push(http::until(&shop.url("tracker", &path), |_| true).await);
        }
        shop.kill(1);
        answers
    };
    let first = picture(&mut shop).await;
    std::fs::remove_dir_all(shop.folder().join("tracker")).unwrap();
    assert!(picture(&mut shop).await == first);
    shop.postgres = Some(pavane_dev::Postgres::start().unwrap());
    assert!(picture(&mut shop).await == first);

    // An export can be imported elsewhere, and comes out the same.
    let (export, file) = (
        printed(shop.pavane(&["export"]), 0),
        shop.folder().join("export.jsonl"),
    );
    std::fs::write(&file, format!("\u{feff}{}", export.replace('\n', "\r\n"))).unwrap();
    assert!(printed(shop.pavane(&["import", file.to_str().unwrap()]), 1).contains("not empty"));
    shop.environment
        .push(("PAVANE_NAMESPACE".into(), "copy".into()));
    printed(shop.pavane(&["import", file.to_str().unwrap()]), 0);
    shop.postgres = None;
    std::fs::remove_dir_all(shop.folder().join("tracker")).unwrap();
    assert!(picture(&mut shop).await == first);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compensated_saga_is_one_connected_trace_across_four_processes() {
    let mut shop = System::new(1, false);
    let jaeger = Jaeger::start(&Jaeger::install().unwrap(), &shop.folder()).unwrap();
    shop.environment = vec![
        (
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT".into(),
            jaeger.collector_url() + "/v1/traces",
        ),
        ("OTEL_BSP_SCHEDULE_DELAY".into(), "100".into()),
    ];
    shop.add(CHECKOUT.into_iter().chain(["tracker"])).await;
    books::seed(&shop).await;
    let (trace, caller) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
    for (id, parent) in [
        ("traced", format!("00-{trace}-{caller}-01")),
        ("unsampled", format!("00-{}-{caller}-00", "1".repeat(32))),
    ] {
        let request = client()
            .put(shop.url("orders", &format!("/orders/{id}?wait=60")))
            .json(&checkout("customer-0", "AQ", "sku-0", 1));
        assert_eq!(
            send(
                request
                    .header("traceparent", &parent)
                    .header("tracestate", "a=b")
                    .header("baggage", "tenant=7")
            )
            .await
            .1["reason"],
            "address_refused"
        );
        for line in printed(shop.pavane(&["export", "--saga", id]), 0).lines() {
            let headers = &serde_json::from_str::<Value>(line).unwrap()["headers"];
            let sent = headers["traceparent"].as_str().unwrap();
            assert_eq!(
                (
                    &sent[..35],
                    &sent[52..],
                    &headers["tracestate"],
                    &headers["baggage"]
                ),
                (
                    &parent[..35],
                    &parent[52..],
                    &json!("a=b"),
                    &json!("tenant=7")
                )
            );
        }
    }
    // The request, four steps and three compensations.
    let found = http::until(&format!("{}/api/traces/{trace}", jaeger.url()), |found| {
        found["data"][0]["spans"][7].is_object()
    })
    .await;
    let spans = found["data"][0]["spans"].as_array().unwrap();
    assert!(spans.iter().all(|span| {
        span["references"][0]["spanID"] == caller
            || spans
                .iter()
                .any(|parent| parent["spanID"] == span["references"][0]["spanID"])
    }));
    let services = found["data"][0]["processes"]
        .as_object()
        .unwrap()
        .values()
        .map(|process| process["serviceName"].as_str().unwrap());
    assert_eq!(BTreeSet::from_iter(services), CHECKOUT.into());
    http::until(&shop.url("tracker", "/api/sagas/checkout/traced"), |saga| {
        saga["trace_id"] == trace
    })
    .await;
}

#[derive(Clone, Event, Serialize, Deserialize)]
#[event("rent.wanted")]
struct Wanted {}

#[derive(Event, Serialize, Deserialize)]
#[event("rent.charged")]
struct Charged {
    #[event(secret)]
    card: String,
    note: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("rent.handed")]
struct Handed {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("rent.refused")]
struct Refused {
    #[event(secret)]
    licence: String,
}

saga! {
    Rent {
        Charge: Wanted  => Charged;
        Hand:   Charged => Handed | Refused;
    }
}

const MARKUP: &str = "<img src=x onerror=\"document.title='run'\">\u{1b}[2J";

#[derive(Default)]
struct Desk {
    can_refund: AtomicBool,
}

#[pavane::handlers]
impl Desk {
    #[step(Rent::Charge, compensate = refund, attempts = 1)]
    fn charge(&self, _: &Wanted) -> Outcome<Charged> {
        Ok(Charged {
            card: "4111-1111".into(),
            note: MARKUP.into(),
        })
    }

    fn refund(&self) -> Result<()> {
        if self.can_refund.load(Ordering::SeqCst) {
            Ok(())
        } else {
            Err(format!("the bank refused {MARKUP}"))?
        }
    }

    #[step(Rent::Hand, compensate = none)]
    fn hand(&self, _: &Charged, call: &Call) -> Deferred<Handed, Refused> {
        if call.saga_id().starts_with("waits") {
            wait()
        } else {
            reject(Refused {
                licence: "4111-2222".into(),
            })
        }
    }
}

async fn desk(ids: &[&str]) -> (System, Service, Arc<Desk>) {
    let (mut system, desk) = (System::new(1, false), Arc::<Desk>::default());
    system.add(["tracker"]).await;
    let service = Service::builder("desk", system.config())
        .handle_shared(desk.clone())
        .spawn()
        .await
        .unwrap();
    for id in ids {
        service.start::<Rent>(id, &Wanted {}).await.unwrap();
    }
    let parked = ids.iter().filter(|id| !id.starts_with("waits")).count();
    http::until(&system.url("tracker", "/api/sagas"), |page| {
        page["sagas"][ids.len() - 1].is_object()
    })
    .await;
    http::until(&system.url("tracker", "/api/parked"), |list| {
        list["parked"][parked - 1]["service"] == "desk"
    })
    .await;
    (system, service, desk)
}

struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    async fn start(system: &System) -> Self {
        if which::which("chromedriver").is_err() {
            assert!(
                pavane_dev::apt_get(&["chromium", "chromium-driver"]).unwrap(),
                "this test needs Chromium and chromedriver on PATH"
            );
        }
        let port = free_port().unwrap();
        let driver = Process::start(
            std::process::Command::new("chromedriver").arg(format!("--port={port}")),
            &system.folder().join("driver.log"),
        )
        .unwrap();
        http::until(&format!("http://127.0.0.1:{port}/status"), |_| true).await;
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
            "--remote-debugging-pipe",
        ];
        flags.extend(
            (std::os::unix::fs::MetadataExt::uid(&system.folder().metadata().unwrap()) == 0)
                .then_some("--no-sandbox"),
        );
        let options = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": flags } } } });
        let session = send(
            client()
                .post(format!("http://127.0.0.1:{port}/session"))
                .json(&options),
        )
        .await
        .1;
        Self {
            session: format!(
                "http://127.0.0.1:{port}/session/{}",
                session["value"]["sessionId"]
                    .as_str()
                    .unwrap_or_else(|| panic!("{session}"))
            ),
            _driver: driver,
        }
    }

    async fn post(&self, path: &str, body: Value) -> Option<Value> {
        Some(send(client().post(format!("{}{path}", self.session)).json(&body)).await)
            .filter(|(status, _)| *status == 200)
            .map(|(_, answer)| answer["value"].clone())
    }

    /// The page redraws itself, so an element may have to be found again.
    async fn act(&self, selector: &str, action: &str, body: Value) {
        let act = async || {
            let element = self
                .post(
                    "/element",
                    json!({ "using": "css selector", "value": selector }),
                )
                .await?;
            self.post(
                &format!(
                    "/element/{}/{action}",
                    element.as_object()?.values().next()?.as_str()?
                ),
                body.clone(),
            )
            .await
        };
        eventually(&format!("{selector} can be used"), act).await;
    }

    async fn shows(&self, text: &str) -> String {
        let page = async || {
            self.post(
                "/execute/sync",
                json!({ "script": "return document.title + document.body.textContent", "args": [] }),
            )
            .await
        };
        eventually(&format!("the page shows {text}"), async || {
            page()
                .await?
                .as_str()
                .map(String::from)
                .filter(|page| page.contains(text))
        })
        .await
    }

    async fn order(&self, button: &str) {
        self.act(button, "click", json!({})).await;
        for field in ["by", "why"] {
            self.act(
                &format!("dialog [name={field}]"),
                "value",
                json!({ "text": "on call" }),
            )
            .await;
        }
        self.act("dialog [value=send]", "click", json!({})).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parked_compensation_is_found_and_retried_in_the_browser() {
    let (system, _service, desk) = desk(&["second", "third", MARKUP]).await;
    let browser = Browser::start(&system).await;
    browser
        .post("/url", json!({ "url": system.url("tracker", "/") }))
        .await
        .unwrap();
    browser.shows("3 parked").await;
    browser.act(".alarm td.id a", "click", json!({})).await;
    let page = browser
        .shows("desk parked the compensate phase of rent.Charge")
        .await;
    assert!(
        page.starts_with("<img")
            && page.contains("the bank refused <img")
            && page.contains("•••")
            && !page.contains("4111"),
        "{page}"
    );

    desk.can_refund.store(true, Ordering::SeqCst);
    browser.order("[data-action=retry]").await;
    browser.shows("Settled: every step is undone").await;
    browser
        .act("nav a[href='/parked']", "click", json!({}))
        .await;
    browser.shows("2 in desk").await;
    browser.order(".title [data-action=retry]").await;
    browser.shows("Nothing is parked").await;
    for (path, text) in [
        ("/flows", "Who reacts to what"),
        ("/services", "leads"),
        ("/sagas?q=sec", "second"),
    ] {
        browser
            .post("/url", json!({ "url": system.url("tracker", path) }))
            .await
            .unwrap();
        browser.shows(text).await;
    }
    send(client().delete(&browser.session)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_lists_steers_and_checks() {
    let (system, _service, desk) = desk(&["stuck", "dropped", "waits-1", "waits-2"]).await;
    let pavane =
        |arguments: &str, code| printed(system.pavane(&Vec::from_iter(arguments.split(' '))), code);
    let shown = pavane("sagas show rent stuck", 0)
        + &pavane("parked list", 0)
        + &pavane("--json sagas show rent stuck", 0);
    assert!(
        shown.contains("needs_attention")
            && shown.contains("the bank refused")
            && !shown.contains('\u{1b}')
            && !shown.contains("4111"),
        "{shown}"
    );
    assert!(pavane("doctor", 1).contains("desk: 2 parked"));
    assert!(
        pavane("sagas list --awaits hand", 0).contains("waits-2")
            && pavane("graph", 0).contains("n0 --> n1")
            && pavane("graph --format dot", 0).contains("n0 -> n1")
    );

    // A build that drops a step would strand the sagas that wait for it.
    let mut build =
        pavane::manifests(&[Service::builder("desk", system.config()).handle(Desk::default())]);
    let file = system.folder().join("build.json");
    std::fs::write(&file, build.to_string()).unwrap();
    pavane(&format!("check {}", file.display()), 0);
    build["desk"]["handlers"].as_array_mut().unwrap().pop();
    std::fs::write(&file, build.to_string()).unwrap();
    let problems = pavane(&format!("check {}", file.display()), 1);
    assert!(
        problems.contains("nobody serves rent.Hand")
            && problems.contains("2 sagas in flight would be stranded"),
        "{problems}"
    );

    let parked: Value = serde_json::from_str(&pavane("parked list --json", 0)).unwrap();
    pavane(
        &format!(
            "parked discard {} --why lost",
            parked["parked"][1]["id"].as_str().unwrap()
        ),
        0,
    );
    http::until(&system.url("tracker", "/api/parked"), |list| {
        list["parked"][1].is_null()
    })
    .await;
    desk.can_refund.store(true, Ordering::SeqCst);
    pavane("parked retry --all --service desk --why mended", 0);
    pavane(
        "sagas resolve rent waits-1 hand --succeeded {} --why phoned",
        0,
    );
    pavane("sagas abort rent waits-2 --why gone", 0);
    assert!(
        pavane("sagas watch rent waits-1", 0).contains("(phoned)")
            && pavane("sagas watch rent waits-2", 1).contains("was compensated")
    );
    assert!(pavane("sagas abort rent waits-1 --why late", 1).contains("too late"));
    assert!(
        pavane("replay desk rent.Hand --dry-run --saga stuck", 0).starts_with("1 events")
            && pavane("replay desk rent.Hand --from-time 1h", 0).contains("under way")
    );
    pavane("doctor", 0);
    pavane(
        &format!("sagas list --tracker 127.0.0.1:{}", free_port().unwrap()),
        3,
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tracker_refuses_other_sites_other_hosts_and_other_addresses_without_a_token() {
    let mut system = System::new(1, false);
    system.add(["tracker"]).await;
    let (url, orders) = (
        system.url("tracker", "/api/orders"),
        json!({ "by": "a", "why": "b", "actions": [] }),
    );
    assert_eq!(send(client().post(&url).json(&orders)).await.0, 200);
    for (name, value) in [
        ("origin", "http://other.example"),
        ("sec-fetch-site", "same-site"),
        ("host", "rebound.example"),
    ] {
        assert_eq!(
            send(client().post(&url).json(&orders).header(name, value))
                .await
                .0,
            403,
            "{name}"
        );
    }
    let open = program("pavane")
        .args([
            "tracker",
            "--listen",
            "0.0.0.0:0",
            "--nats",
            &system.nats_url(),
        ])
        .current_dir(system.folder())
        .output();
    assert!(printed(open.unwrap(), 1).contains("PAVANE_TRACKER_TOKEN must be set"));

    let token = "a-token-of-some-length";
    system
        .environment
        .push(("PAVANE_TRACKER_TOKEN".into(), token.into()));
    system.launch(0);
    system.ready().await;
    let list = || client().get(system.url("tracker", "/api/sagas"));
    let statuses = [
        send(list()).await.0,
        send(list().bearer_auth("wrong")).await.0,
        send(list().basic_auth("", Some(token))).await.0,
        get(&system.url("tracker", "/healthz")).await.0,
    ];
    assert_eq!(statuses, [401, 401, 200, 200]);
    printed(system.pavane(&["sagas", "list"]), 0);
}
