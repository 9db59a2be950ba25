//! Outside calls and waiting steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pavane::{Finish, Status};
use tokio::time::sleep;

use crate::fixtures::*;

/// The distinct keys that `charge` and `refund` have noted.
fn idempotency_keys(shop: &Shop) -> std::collections::BTreeSet<String> {
    shop.notes
        .all()
        .iter()
        .filter_map(|note| note.split(' ').nth(1))
        .map(String::from)
        .collect()
}

#[tokio::test]
async fn a_call_that_never_answers_is_compensated_by_its_key_and_with_no_output() {
    let shop = Shop::open().await;
    let verdict = shop.run("silent").await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Deadline)));
    assert!(
        shop.calls()
            .ends_with(&["charge", "refund", "release", "cancel"].map(String::from))
    );
    assert!(
        shop.notes
            .all()
            .iter()
            .any(|note| note.starts_with("refund") && note.ends_with("false"))
    );
    assert_eq!(idempotency_keys(&shop).len(), 1);
}

#[tokio::test]
async fn a_rejection_after_a_lost_answer_is_compensated_all_the_same() {
    let shop = Shop::open().await;
    shop.run("lost, then declined").await;
    assert_eq!(
        shop.calls(),
        ["charge", "charge", "refund", "release", "cancel"]
    );
}

#[tokio::test]
async fn a_call_whose_process_dies_is_made_again_with_the_same_key_within_ten_seconds() -> Result<()>
{
    let shop = Shop::open().await;
    shop.orders.start::<Checkout>("o", &order("silent")).await?;
    sleep(Duration::from_secs(1)).await;
    shop.test.crash("payments").await;
    sleep(Duration::from_secs(8)).await;
    assert_eq!(shop.calls(), vec!["charge".to_owned(); 2]);
    assert_eq!(idempotency_keys(&shop).len(), 1);
    Ok(())
}

#[tokio::test]
async fn finish_says_whether_it_was_accepted_a_duplicate_or_too_late() -> Result<()> {
    let (shop, payments) = Shop::open_with_payments().await;
    let finish = async |id, result| {
        payments
            .finish(Checkout::Charge, shop.token(id).await, result)
            .await
    };
    for id in ["paid", "declined", "late"] {
        shop.test.start::<Checkout>(id, &order("wait")).await;
    }
    assert_eq!(finish("paid", Ok(Paid::default())).await?, Finish::Accepted);
    assert_eq!(
        finish("paid", Ok(Paid::default())).await?,
        Finish::Duplicate
    );
    assert_eq!(
        finish("declined", Err(Declined::default())).await?,
        Finish::Accepted
    );

    shop.test.settled::<Checkout>("late").await;
    assert_eq!(finish("late", Ok(Paid::default())).await?, Finish::TooLate);

    assert!(shop.test.settled::<Checkout>("paid").await.is_committed());

    // Waiting counts as having run, so both aborts bring a refund.
    assert_eq!(
        shop.calls().iter().filter(|call| *call == "refund").count(),
        2
    );
    assert_eq!(shop.test.events::<Paid>().len(), 1);
    Ok(())
}

#[tokio::test]
async fn finish_may_come_before_the_wait_commits() -> Result<()> {
    let (shop, payments) = Shop::open_with_payments().await;
    let saga = shop
        .orders
        .start::<Checkout>("o", &order("slow wait"))
        .await?;
    sleep(Duration::from_secs(1)).await;
    let finish = payments
        .finish(Checkout::Charge, saga.token(), Ok(Paid("early".into())))
        .await?;
    assert_eq!(finish, Finish::Accepted);
    assert!(saga.verdict().await?.is_committed());

    shop.test.quiet().await;
    assert_eq!(shop.test.events::<Paid>(), [Paid("early".into())]);
    Ok(())
}

/// Counts outside calls. The text of a `Ping` says for how many milliseconds its call lasts.
#[derive(Default)]
struct Gauge {
    running: AtomicU32,
    most_at_once: AtomicU32,
    calls: AtomicU32,
}

#[pavane::handlers]
impl Gauge {
    #[on(concurrency = 7, timeout = "3h")]
    async fn call(&self, ping: &Ping, cx: &mut Context) {
        self.calls.fetch_add(1, Ordering::Relaxed);
        let running = self.running.fetch_add(1, Ordering::Relaxed) + 1;
        self.most_at_once.fetch_max(running, Ordering::Relaxed);
        sleep(Duration::from_millis(ping.0.parse().unwrap_or(0))).await;
        self.running.fetch_sub(1, Ordering::Relaxed);
        cx.update("done", |done: &mut One<Count>| done.or_default().0 += 1);
    }

    #[step(Checkout::Charge, compensate = refund, at_most_once)]
    async fn charge(&self, _: &Reserved) -> Outcome<Paid, Declined> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        Err("connection reset")?
    }

    fn refund(&self, #[key("refunds")] refunds: &mut One<Count>) {
        refunds.or_default().0 += 1;
    }
}

async fn start_gauge(test: &Harness) -> (Service, Arc<Gauge>) {
    let gauge = Arc::new(Gauge::default());
    let shared = gauge.clone();
    let service = test
        .service("gauge", move |service| {
            service.handle_shared(shared.clone())
        })
        .await;
    (service, gauge)
}

#[tokio::test]
async fn calls_overlap_up_to_their_limit_and_each_write_commits_once() -> Result<()> {
    let test = Harness::new();
    let (service, gauge) = start_gauge(&test).await;
    for _ in 0..100 {
        service.emit(&Ping("100".into())).await?;
    }
    sleep(Duration::from_secs(2)).await;
    assert_eq!(count(&service, "done").await, 100);
    assert_eq!(gauge.most_at_once.load(Ordering::Relaxed), 7);
    assert_eq!(gauge.calls.load(Ordering::Relaxed), 100);
    Ok(())
}

#[tokio::test]
async fn a_long_call_keeps_its_claim_shows_its_holder_and_holds_nothing_up() -> Result<()> {
    let test = Harness::new();
    let (service, gauge) = start_gauge(&test).await;
    service
        .emit(&Ping((30 * MINUTE).as_millis().to_string()))
        .await?;
    service.emit(&Ping("1".into())).await?;
    sleep(MINUTE).await;
    assert_eq!(count(&service, "done").await, 1);
    assert!(
        notices(&test, "claimed")[0]["claimed"]["holder"]
            .as_str()
            .unwrap()
            .starts_with("gauge-")
    );

    test.quiet().await;
    assert_eq!(count(&service, "done").await, 2);
    assert_eq!(gauge.calls.load(Ordering::Relaxed), 2);
    Ok(())
}

#[tokio::test]
async fn an_at_most_once_step_is_compensated_instead_of_retried() {
    let shop = Shop::without_payments().await;
    let (service, gauge) = start_gauge(&shop.test).await;
    shop.test.start::<Checkout>("o", &order("ok")).await;
    let status = shop.test.status::<Checkout>("o").await;
    let Status::Settled(Verdict::Aborted(Abort::Failed(why))) = status else {
        panic!("the step has not failed: {status:?}");
    };
    assert!(why.contains("connection reset"), "{why}");

    // The other call is the reaction to the reservation's ping.
    assert_eq!(count(&service, "refunds").await, 1);
    assert_eq!(notices(&shop.test, "rejected").len(), 1);
    assert_eq!(gauge.calls.load(Ordering::Relaxed), 2);
}
