//! An operator finds parked work and acts on it, in the browser and with the command.

use super::*;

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

/// Starts a tracker and a saga for each id. Those whose id begins with `waits` wait, and the others
/// end up with a parked compensation.
async fn start_rentals(ids: &[&str]) -> (System, Service, Arc<Desk>) {
    let mut system = System::on_sqlite();
    let desk = Arc::<Desk>::default();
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

/// Clicks the button of an operator command, and fills in and sends its dialog.
async fn send_command(browser: &Browser, button: &str) {
    browser.click(button).await;
    browser.type_into("dialog [name=by]", "on call").await;
    browser.type_into("dialog [name=why]", "on call").await;
    browser.click("dialog [value=send]").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parked_compensation_is_found_and_retried_in_the_browser() {
    let (system, _service, desk) = start_rentals(&["second", "third", MARKUP]).await;
    let browser = Browser::start(&system).await;
    browser.open(&system.url("tracker", "/")).await;
    browser.wait_for_text("3 parked").await;
    browser.click(".alarm td.id a").await;
    let page = browser
        .wait_for_text("desk parked the compensate phase of rent.Charge")
        .await;
    assert!(page.starts_with("<img"), "{page}");
    assert!(page.contains("the bank refused <img"), "{page}");
    assert!(page.contains("•••"), "{page}");
    assert!(!page.contains("4111"), "{page}");

    desk.can_refund.store(true, Ordering::SeqCst);
    send_command(&browser, "[data-action=retry]").await;
    browser.wait_for_text("Settled: every step is undone").await;
    browser.click("nav a[href='/parked']").await;
    browser.wait_for_text("2 in desk").await;
    send_command(&browser, ".title [data-action=retry]").await;
    browser.wait_for_text("Nothing is parked").await;
    for (path, text) in [
        ("/flows", "Who reacts to what"),
        ("/services", "leads"),
        ("/sagas?q=sec", "second"),
    ] {
        browser.open(&system.url("tracker", path)).await;
        browser.wait_for_text(text).await;
    }
    browser.quit().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_lists_sagas_sends_operator_commands_and_checks_builds() {
    let (system, _service, desk) = start_rentals(&["stuck", "dropped", "waits-1", "waits-2"]).await;
    let pavane = |arguments: &str, exit_code| {
        let arguments: Vec<&str> = arguments.split(' ').collect();
        printed(system.pavane(&arguments), exit_code)
    };
    let shown = pavane("sagas show rent stuck", 0)
        + &pavane("parked list", 0)
        + &pavane("--json sagas show rent stuck", 0);
    assert!(shown.contains("needs_attention"), "{shown}");
    assert!(shown.contains("the bank refused"), "{shown}");
    assert!(!shown.contains('\u{1b}'), "{shown}");
    assert!(!shown.contains("4111"), "{shown}");
    assert!(pavane("doctor", 1).contains("desk: 2 parked"));
    assert!(pavane("sagas list --awaits hand", 0).contains("waits-2"));
    assert!(pavane("graph", 0).contains("n0 --> n1"));
    assert!(pavane("graph --format dot", 0).contains("n0 -> n1"));

    // A build that drops a step would strand the sagas that wait for it.
    let mut build =
        pavane::manifests(&[Service::builder("desk", system.config()).handle(Desk::default())]);
    let file = system.folder().join("build.json");
    std::fs::write(&file, build.to_string()).unwrap();
    pavane(&format!("check {}", file.display()), 0);
    build["desk"]["handlers"].as_array_mut().unwrap().pop();
    std::fs::write(&file, build.to_string()).unwrap();
    let problems = pavane(&format!("check {}", file.display()), 1);
    assert!(problems.contains("nobody serves rent.Hand"), "{problems}");
    assert!(
        problems.contains("2 sagas in flight would be stranded"),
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
    assert!(pavane("sagas watch rent waits-1", 0).contains("(phoned)"));
    assert!(pavane("sagas watch rent waits-2", 1).contains("was compensated"));
    assert!(pavane("sagas abort rent waits-1 --why late", 1).contains("too late"));
    assert!(pavane("replay desk rent.Hand --dry-run --saga stuck", 0).starts_with("1 events"));
    assert!(pavane("replay desk rent.Hand --from-time 1h", 0).contains("under way"));

    pavane("doctor", 0);
    pavane(
        &format!("sagas list --tracker 127.0.0.1:{}", free_port().unwrap()),
        3,
    );
}
