//! Lists of parked work, and operator commands on it.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_long_list_of_parked_work_comes_in_pages_that_fit_a_message() {
    const COUNT: usize = 450;
    let system = System::on_sqlite();
    let (loans, vault) = spawn_bank(system.config()).await;
    let start = async |number: usize| {
        loans
            .start::<Loan>(&number.to_string(), &Wanted("broken".into()))
            .await
    };
    futures_util::future::try_join_all((0..COUNT).map(start))
        .await
        .unwrap();
    let all = async || Some(vault.parked(COUNT).await.ok()?).filter(|parked| parked.len() == COUNT);
    let expected: Vec<_> = eventually("all are parked", all)
        .await
        .iter()
        .map(|work| work.id)
        .collect();

    let operator = system.operator().await;
    let mut page = operator.parked("vault", None).await.unwrap();
    let mut listed: Vec<_> = page.items.iter().map(|work| work.id).collect();
    assert!(listed.len() < COUNT);

    while page.next.is_some() {
        page = operator.parked("vault", page.next).await.unwrap();
        listed.extend(page.items.iter().map(|work| work.id));
    }
    assert_eq!(listed, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_discarded_compensation_is_never_shown_as_done() {
    let mut system = System::on_sqlite();
    system.add(["tracker"]).await;
    let (loans, _vault) = spawn_bank(system.config()).await;
    loans
        .start::<Loan>("refused", &Wanted("refused".into()))
        .await
        .unwrap();
    http::until(&system.url("tracker", "/api/parked"), |list| {
        list["parked"][0].is_object()
    })
    .await;
    assert!(pavane(&system, "parked discard --all --why lost", 0).contains("not undone"));

    let shortfall = "Hold was not undone: its compensation was discarded";
    for (command, exit_code) in [
        ("sagas watch loan refused", 1),
        ("sagas show loan refused", 0),
        ("sagas list", 0),
    ] {
        let shown = pavane(&system, command, exit_code);
        assert!(shown.contains(shortfall), "{shown}");
        assert!(!shown.contains("every step is undone"), "{shown}");
    }
    let saga = get(&system.url("tracker", "/api/sagas/loan/refused"))
        .await
        .body;
    assert_eq!(saga["discarded"], json!(["Hold"]));
    assert_eq!(saga["steps"][1]["state"], json!("discarded"));

    for path in ["/sagas/loan/refused", "/sagas"] {
        let page = client()
            .get(system.url("tracker", path))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        assert!(page.contains(shortfall), "{page}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_through_the_tracker_holds_only_for_what_it_showed() {
    let mut system = System::on_sqlite();
    system.add(["tracker"]).await;
    let (loans, _vault) = spawn_bank(system.config()).await;
    loans
        .start::<Loan>("broken", &Wanted("broken".into()))
        .await
        .unwrap();
    let url = system.url("tracker", "/api/sagas/loan/broken");
    let seen = http::until(&url, |saga| saga["parked"][0].is_object()).await;
    pavane(&system, "parked retry --all --why hope", 0);
    http::until(&url, |saga| {
        saga["parked"][0].is_object() && saga["parked"][0]["id"] != seen["parked"][0]["id"]
    })
    .await;

    let by_job = (json!({ "job": seen["parked"][0]["job"] }), Value::Null);
    let by_step = (
        json!({ "step": [seen["run"], "loan.Hold"] }),
        seen["steps"][1]["seen"].clone(),
    );
    for (target, seen) in [by_job, by_step] {
        let commands = json!({
            "by": "a",
            "why": "b",
            "actions": [["vault", { "discard": target }]],
            "seen": seen,
        });
        let outcomes = send(
            client()
                .post(system.url("tracker", "/api/orders"))
                .json(&commands),
        )
        .await
        .body;
        assert!(
            outcomes[0]["refused"]
                .as_str()
                .is_some_and(|why| why.contains("parked again")),
            "{outcomes}"
        );
    }
    let status = loans.status::<Loan>("broken").await.unwrap();
    assert!(matches!(status, Some(Status::Running)));
}
