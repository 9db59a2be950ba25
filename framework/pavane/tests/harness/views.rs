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
    let view = service.view("tally").unwrap();
    let count = view.get::<Count>("all").await.unwrap();
    count.map_or(0, |count| count.value.0)
}

async fn emit_pings(test: &Harness, pings: &[&str]) -> Service {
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
    emit_pings(&test, &["1", "poison", "2"]).await;
    test.redeliver_all().await;
    let service = test
        .service("source", |service| service.handle(Tally))
        .await;
    let event = service.emit(&Ping::default()).await?;
    service.view("tally")?.seen(event).await?;
    assert_eq!(tally(&service).await, 3);
    assert_eq!(service.parked(9).await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_new_version_is_built_beside_the_old_and_readers_see_no_gap() {
    let test = Harness::new();
    emit_pings(&test, &["ping"; 600]).await;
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
        let test = Harness::new();
        let notes = Notes::default();
        let its_notes = notes.clone();
        let service = test
            .service("reader", move |service| {
                service.handle(Tally).handle(Mailer(its_notes.clone()))
            })
            .await;
        emit_pings(&test, pings).await;
        test.advance(9 * DAY).await;
        tokio::time::sleep(MINUTE).await;
        for handler in ["on:ping", "tally"] {
            let replay = Action::Replay {
                handler: handler.into(),
                from: 1,
                saga: None,
            };
            test.order("reader", replay).await?;
            tokio::time::sleep(MINUTE).await;
            assert_eq!(tally(&service).await, pings.len() as i64);
        }
        test.order("reader", Action::Rebuild("tally".into()))
            .await?;
        assert_eq!(tally(&service).await, pings.len() as i64);
        assert_eq!(service.view("tally")?.generation().await?, 2);
        assert_eq!(notes.all().len(), pings.len());
        assert_eq!(service.parked(9).await?.len(), 0);

        // The next round's harness pauses the clock again.
        tokio::time::resume();
    }
    Ok(())
}

#[tokio::test]
async fn a_reaction_added_later_starts_from_then_until_history_is_replayed_to_it() -> Result<()> {
    let test = Harness::new();
    let notes = Notes::default();
    emit_pings(&test, &["old"]).await;
    let source = start_with_notes(&test, "source", Mailer, &notes).await;
    source.emit(&Ping("new".into())).await?;
    tokio::time::sleep(MINUTE).await;
    assert_eq!(notes.all(), ["new"]);

    let replay = Action::Replay {
        handler: "on:ping".into(),
        from: 1,
        saga: None,
    };
    test.order("source", replay).await?;
    tokio::time::sleep(MINUTE).await;
    assert_eq!(notes.all(), ["new", "old"]);
    Ok(())
}
