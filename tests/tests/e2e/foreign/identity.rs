//! How a foreign message is told apart from others, and what becomes of one that cannot be read.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn each_cloudevent_with_an_empty_id_is_parked() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    for (id, cents) in [("", 1), ("", 2), (" ", 3), ("sound", 4)] {
        bank.publish("bank.paid", cloud_event(id, "paid", cents))
            .await?;
    }
    let ledger = ledger_of(system.config(), payments("bank.paid", Identity::CloudEvent))
        .spawn()
        .await?;
    bank.wait_for_acknowledgements().await;
    assert_holds(&ledger, "booked", [4]).await;

    let parked = ledger.parked(9).await?;
    let without_id = parked
        .iter()
        .filter(|parked| parked.error.contains("`id` is empty"));
    assert_eq!(without_id.count(), 3);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn tombstones_can_be_passed_over_and_other_unreadable_messages_are_still_parked() -> Result<()>
{
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    for body in ["", "{", ""] {
        bank.publish("bank.paid", body).await?;
    }
    bank.pay([4]).await?;
    let ledger = ledger_of(
        system.config(),
        payments("bank.paid", Identity::Field("/id")).skip_empty(),
    )
    .spawn()
    .await?;
    bank.wait_for_acknowledgements().await;
    assert_holds(&ledger, "booked", [4]).await;

    let parked = ledger.parked(9).await?;
    assert!(parked.len() == 1, "{parked:?}");
    assert!(parked[0].error.contains("message 2 "), "{parked:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cloudevent_continues_its_trace_in_either_mode() -> Result<()> {
    #[derive(Default, Entity, Serialize, Deserialize)]
    #[entity("trace")]
    struct Headers(String);

    struct Tracer;

    #[pavane::handlers]
    impl Tracer {
        #[on]
        fn note(
            &self,
            paid: &Paid,
            call: &Call,
            #[key(paid.cents.to_string())] headers: &mut One<Headers>,
        ) {
            let values: Vec<_> = call.trace_headers().map(|(_, value)| value).collect();
            headers.set(Headers(values.join(" ")));
        }
    }

    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    let parent = format!("00-{}-{}-01", "a".repeat(32), "b".repeat(16));
    let attributes = "ce-id: 1\r\nce-source: bank\r\nce-type: paid\r\nce-tracestate: k=v\r\n";
    system.nats[0].publish_raw(
        "bank.paid",
        &format!("{attributes}ce-traceparent: {parent}\r\n"),
        r#"{"cents":1}"#,
    )?;
    let mut structured = cloud_event("2", "paid", 2);
    structured["traceparent"] = parent.as_str().into();
    structured["tracestate"] = "k=v".into();
    bank.publish("bank.paid", structured).await?;

    let service = Service::builder("tracer", system.config()).handle(Tracer);
    let service = service
        .consume(payments("bank.paid", Identity::CloudEvent))
        .spawn()
        .await?;
    for key in ["1", "2"] {
        let headers = eventually("it is handled", async || {
            service.get::<Headers>(key).await.ok()?
        })
        .await;
        assert_eq!(headers.value.0, format!("{parent} k=v"));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn ids_that_are_long_numbers_are_told_apart() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    for cents in [0, 1, 2, 1] {
        bank.publish(
            "bank.paid",
            format!(r#"{{"id": 2027010400000000000000{cents}, "cents": {cents}}}"#),
        )
        .await?;
    }
    let ledger = ledger_of(
        system.config(),
        payments("bank.paid", Identity::Field("/id")),
    )
    .spawn()
    .await?;
    bank.wait_for_acknowledgements().await;
    assert_holds(&ledger, "booked", [0, 1, 2]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_with_headers_that_the_client_cannot_parse_are_handled() -> Result<()> {
    let system = System::on_sqlite();
    let bank = Bank::open(&system).await?;
    for cents in [0, 10, 20] {
        let body = json!({ "cents": cents }).to_string();
        system.nats[0]
            .publish_raw("bank.paid", "Till Number: 4\r\n", &body)
            .unwrap();
        bank.pay(cents + 1..cents + 10).await?;
    }
    let ledger = ledger(system.config()).spawn().await?;
    assert_holds(&ledger, "booked", 0..30).await;

    bank.wait_for_acknowledgements().await;
    Ok(())
}
