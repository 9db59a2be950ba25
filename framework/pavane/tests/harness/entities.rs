//! Entities, from outside any saga.

use pavane::{Error, Version, partner};

use crate::fixtures::*;

fn add(count: &mut One<Count>, cx: &mut Context) -> Result<i64> {
    count.or_default().0 += 1;
    cx.emit(&Ping::default());
    Ok(count.or_default().0)
}

struct Mailbox;

#[pavane::handlers]
impl Mailbox {
    #[on]
    fn receive(&self, _: &Order, #[key] count: &mut One<Count>) {
        count.or_default().0 += 1;
    }

    #[on]
    fn transfer(&self, it: &Paid, #[key("a")] from: &mut One<Count>, #[key(&it.0)] to: &mut One<Count>) {
        from.or_default().0 -= 1;
        to.or_default().0 += 1;
    }
}

async fn mailbox() -> (Harness, Service) {
    let test = Harness::new();
    let service = test.service("mailbox", |service| service.handle(Mailbox)).await;
    (test, service)
}

#[tokio::test]
async fn a_repeated_request_gets_the_first_answer_again() -> Result<()> {
    let (test, service) = mailbox().await;
    let mut answers = Vec::new();
    for request in ["r1", "r2", "r1"] {
        let updated = service.update("c", add).request(request).await?;
        answers.push((updated.answer, updated.is_repeat));
    }
    test.quiet().await;
    assert_eq!((answers, test.events::<Ping>().len()), (vec![(1, false), (2, false), (1, true)], 2));
    Ok(())
}

#[tokio::test]
async fn a_stale_or_blind_write_is_refused_and_versions_never_repeat() -> Result<()> {
    let (test, service) = mailbox().await;
    let first = service.update("c", add).expecting(None).await?.version;
    assert_eq!(service.update("c", add).expecting(None).await.err(), Some(Error::Blind));
    let second = service.update("c", add).expecting(first).await?.version;
    assert_eq!(service.update("c", add).expecting(first).await.err(), Some(Error::Stale { current: second }));
    service.update("c", |count: &mut One<Count>, _| Ok(count.take().is_some())).await?;
    let third = service.update("c", add).await?.version;
    test.quiet().await;
    let emitted: Vec<Option<Version>> =
        test.history().into_iter().filter_map(|event| event.emitter).map(|emitter| Some(emitter.version)).collect();
    assert!(first < second && second < third);
    assert_eq!(emitted, [first, second, third]);
    Ok(())
}

#[tokio::test]
async fn a_message_reaches_the_key_that_it_is_addressed_to() -> Result<()> {
    let (test, service) = mailbox().await;
    service.send("a \0 €.*>", &Order::default()).await?;
    test.quiet().await;
    assert_eq!(count(&service, "a \0 €.*>").await, 1);
    Ok(())
}

#[tokio::test]
async fn two_parameters_for_one_entity_park_instead_of_losing_a_write() -> Result<()> {
    let (test, service) = mailbox().await;
    service.emit(&Paid("a".into())).await?;
    test.quiet().await;
    assert_eq!(count(&service, "a").await, 0);
    assert!(service.parked(1).await?[0].error.contains("take both in one `Many`"));
    Ok(())
}

#[tokio::test]
async fn partners_are_listed_by_their_own_entity_alone() -> Result<()> {
    let (_test, service) = mailbox().await;
    for (key, other) in [("tea", "pot"), ("tea", "cup"), ("teap", "ot"), (&"k".repeat(256), &"p".repeat(256))] {
        service.update(&partner(key, other), add).await?;
    }
    assert_eq!(
        Vec::from_iter(service.partners::<Count>("tea", None, 9).await?.into_iter().map(|it| it.key)),
        ["cup", "pot"]
    );
    Ok(())
}
