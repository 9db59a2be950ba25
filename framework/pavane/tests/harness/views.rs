//! Views and replays.

use crate::fixtures::*;

struct Tally;

#[pavane::view("tally")]
impl Tally {
    #[on]
    fn count(&self, ping: &Ping, #[key("all")] all: &mut One<Count>) -> Result<()> {
        all.or_default().0 += 1;
        if ping.0 == "poison" {
            fatal("poisoned")
        } else {
            Ok(())
        }
    }
}

struct DoubleTally;

#[pavane::view("tally", version = 2)]
impl DoubleTally {
    #[on]
    fn count(&self, _: &Ping, #[key("all")] all: &mut One<Count>) {
        all.or_default().0 += 2;
    }
}

struct Mailer(Notes);

#[pavane::handlers]
impl Mailer {
    #[on]
    async fn mail(&self, ping: &Ping) {
        self.0.add(&ping.0);
    }
}

async fn tally(service: &Service) -> i64 {
    service
        .view("tally")
        .unwrap()
        .get::<Count>("all")
        .await
        .unwrap()
        .map_or(0, |count| count.value.0)
}

async fn pinged(test: &Harness, pings: &[&str]) -> Service {
    let source = test.service("source", |service| service).await;
    for ping in pings {
        source.emit(&Ping((*ping).into())).await.unwrap();
    }
    test.quiet().await;
    source
}

#[tokio::test]
async fn a_view_added_later_fills_from_history_counts_each_event_once_and_can_be_awaited()
-> Result<()> {
    let test = Harness::new();
    pinged(&test, &["1", "poison", "2"]).await;
    test.redeliver_all().await;
    let service = test
        .service("source", |service| service.handle(Tally))
        .await;
    let event = service.emit(&Ping::default()).await?;
    service.view("tally")?.seen(event).await?;
    assert_eq!(
        (tally(&service).await, service.parked(9).await?.len()),
        (3, 1)
    );
    Ok(())
}

#[tokio::test]
async fn a_new_version_is_built_beside_the_old_and_readers_see_no_gap() {
    let test = Harness::new();
    pinged(&test, &["ping"; 600]).await;
    test.service("reader", |service| service.handle(Tally))
        .await;
    test.quiet().await;
    let reader = test
        .service("reader", |service| service.handle(DoubleTally))
        .await;
    let watch = async {
        loop {
            assert!([600, 1200].contains(&tally(&reader).await));
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    };
    tokio::select! { () = test.quiet() => {}, () = watch => {} }
    assert_eq!(tally(&reader).await, 1200);
}

#[tokio::test]
async fn a_replay_or_rebuild_repeats_no_side_effect_even_once_the_inbox_is_pruned() -> Result<()> {
    for pings in [&[][..], &["1"], &["1", "2", "3"]] {
        let (test, notes) = (Harness::new(), Notes::default());
        let its_notes = notes.clone();
        let service = test
            .service("reader", move |service| {
                service.handle(Tally).handle(Mailer(its_notes.clone()))
            })
            .await;
        pinged(&test, pings).await;
        test.advance(9 * DAY).await;
        tokio::time::sleep(MINUTE).await;
        for handler in ["on:ping", "tally"] {
            test.order(
                "reader",
                Action::Replay {
                    handler: handler.into(),
                    from: 1,
                    saga: None,
                },
            )
            .await?;
            tokio::time::sleep(MINUTE).await;
            assert_eq!(tally(&service).await, pings.len() as i64);
        }
        test.order("reader", Action::Rebuild("tally".into()))
            .await?;
        assert_eq!(
            (
                tally(&service).await,
                service.view("tally")?.generation().await?
            ),
            (pings.len() as i64, 2)
        );
        assert_eq!(
            (notes.all().len(), service.parked(9).await?.len()),
            (pings.len(), 0)
        );
        tokio::time::resume();
    }
    Ok(())
}

#[tokio::test]
async fn a_reaction_added_later_starts_from_then_until_history_is_replayed_to_it() -> Result<()> {
    let (test, notes) = (Harness::new(), Notes::default());
    pinged(&test, &["old"]).await;
    let its_notes = notes.clone();
    test.service("source", move |service| {
        service.handle(Mailer(its_notes.clone()))
    })
    .await
    .emit(&Ping("new".into()))
    .await?;
    tokio::time::sleep(MINUTE).await;
    assert_eq!(notes.all(), ["new"]);
    test.order(
        "source",
        Action::Replay {
            handler: "on:ping".into(),
            from: 1,
            saga: None,
        },
    )
    .await?;
    tokio::time::sleep(MINUTE).await;
    assert_eq!(notes.all(), ["new", "old"]);
    Ok(())
}
