//! What a step has promised holds, whichever build is running when the verdict comes.

use pavane::Status;

use crate::fixtures::*;

/// A build of `inventory` that has neither a completion nor a compensation.
struct WithoutSecondPhase;

#[pavane::handlers]
impl WithoutSecondPhase {
    #[step(Checkout::Reserve, compensate = keep)]
    fn reserve(&self, placed: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved(placed.0.clone()))
    }
}

/// A build of `inventory` whose compensation takes the step's event, which that of [`Inventory`]
/// does not.
struct ReleasesByOutput(Notes);

#[pavane::handlers]
impl ReleasesByOutput {
    #[step(Checkout::Reserve, compensate = release)]
    fn reserve(&self, placed: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved(placed.0.clone()))
    }

    fn release(&self, reserved: Option<&Reserved>) {
        self.0.add(format!("release {reserved:?}"));
    }
}

/// A shop with one saga, whose `Reserve` step has run and whose `Charge` step has no service yet.
async fn shop_with_a_hold() -> Shop {
    let shop = Shop::without_payments().await;
    shop.orders
        .start::<Checkout>("o", &order("fine"))
        .deadline(30 * DAY)
        .await
        .unwrap();
    shop.test.quiet().await;
    assert_eq!(count(&shop.inventory, "held").await, 1);
    shop
}

async fn deploy_inventory(shop: &Shop) {
    start_with_notes(&shop.test, "inventory", Inventory, &shop.notes).await;
}

#[tokio::test]
async fn a_completion_waits_through_a_rollback_for_a_build_that_has_it() {
    let shop = shop_with_a_hold().await;
    shop.test
        .service("inventory", |service| service.handle(WithoutSecondPhase))
        .await;
    shop.start_payments().await;
    shop.test.advance(MINUTE).await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Decided(Verdict::Committed)));

    deploy_inventory(&shop).await;
    assert!(shop.test.settled::<Checkout>("o").await.is_committed());
    assert_eq!(shop.calls(), ["charge", "confirm", "sell"]);
}

#[tokio::test]
async fn a_completion_that_no_build_has_is_parked_and_never_announced() {
    let shop = shop_with_a_hold().await;
    let inventory = shop
        .test
        .service("inventory", |service| service.handle(WithoutSecondPhase))
        .await;
    shop.start_payments().await;
    shop.test.advance(120 * MINUTE).await;
    let parked = inventory.parked(9).await.unwrap();
    assert_eq!(parked.len(), 1);
    assert_eq!(parked[0].saga.as_deref(), Some("o"));
    assert_eq!(parked[0].phase, Phase::Complete);
    assert!(
        parked[0].error.contains("this build has no method"),
        "{}",
        parked[0].error
    );

    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Decided(_)));
}

#[tokio::test]
async fn a_compensation_waits_through_a_rollback_for_a_build_that_has_it() {
    let shop = shop_with_a_hold().await;
    shop.test
        .service("inventory", |service| service.handle(WithoutSecondPhase))
        .await;
    shop.test
        .stub(Checkout::Charge, |_| reject(Declined::default()))
        .await;
    shop.test.advance(MINUTE).await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Decided(Verdict::Aborted(_))));

    deploy_inventory(&shop).await;
    shop.test.settled::<Checkout>("o").await;
    assert_eq!(
        count(&shop.test.replica("inventory").await, "held").await,
        0
    );
}

#[tokio::test]
async fn a_new_build_does_not_compensate_for_what_an_old_one_never_held() {
    let shop = Shop::without_payments().await;
    shop.test
        .service("inventory", |service| service.handle(WithoutSecondPhase))
        .await;
    shop.test.start::<Checkout>("o", &order("declined")).await;
    assert_eq!(shop.test.events::<Reserved>().len(), 1);

    deploy_inventory(&shop).await;
    shop.start_payments().await;
    assert!(!shop.test.settled::<Checkout>("o").await.is_committed());
    assert_eq!(shop.calls(), ["charge", "cancel"]);
}

#[tokio::test]
async fn a_compensation_that_is_deployed_later_gets_the_output() {
    let shop = shop_with_a_hold().await;
    start_with_notes(&shop.test, "inventory", ReleasesByOutput, &shop.notes).await;
    shop.test
        .stub(Checkout::Charge, |_| reject(Declined::default()))
        .await;
    shop.test.settled::<Checkout>("o").await;
    assert_eq!(
        shop.notes.all(),
        [r#"release Some(Reserved("fine"))"#, "cancel"]
    );
}

saga! {
    Short(kind = "checkout") {
        Place:   Order  => Placed;
        Reserve: Placed => Reserved, pivot;
    }
}

struct SellsAsPivot;

#[pavane::handlers]
impl SellsAsPivot {
    #[step(Short::Reserve, compensate = none)]
    fn sell(&self, #[key("sold")] sold: &mut One<Count>) -> Outcome<Reserved> {
        sold.or_default().0 += 1;
        Ok(Reserved::default())
    }
}

#[tokio::test]
async fn a_former_pivot_does_not_run_in_a_plan_that_may_abort_after_it() {
    let shop = Shop::without_payments().await;
    let inventory = shop
        .test
        .service("inventory", |service| service.handle(SellsAsPivot))
        .await;
    shop.start_payments().await;
    shop.test.start::<Checkout>("o", &order("fine")).await;
    assert_eq!(count(&inventory, "sold").await, 0);
    assert!(
        notices(&shop.test, "failed")[0]
            .to_string()
            .contains("with no compensation")
    );

    deploy_inventory(&shop).await;
    assert!(shop.test.settled::<Checkout>("o").await.is_committed());
}

saga! { Authorisation { Authorise: Order => Paid; } }

struct Card(Notes);

#[pavane::handlers]
impl Card {
    #[step(Authorisation::Authorise, complete = capture, compensate = none)]
    async fn authorise(&self, call: &Call) -> Outcome<Paid> {
        if call.attempt() == 1 {
            Err("no answer")?
        }
        skip(Paid("nothing to pay".into()))
    }

    async fn capture(&self, paid: &Paid) {
        self.0.add(&paid.0);
    }
}

#[tokio::test]
async fn a_skip_after_a_lost_attempt_is_completed_with_its_output() {
    let test = Harness::new();
    let notes = Notes::default();
    start_with_notes(&test, "card", Card, &notes).await;
    let verdict = test.run::<Authorisation>("a", &order("")).await;
    assert!(verdict.is_committed());
    assert_eq!(notes.all(), ["nothing to pay"]);
}

struct AbortCounter;

#[pavane::handlers]
impl AbortCounter {
    #[on]
    fn aborted(&self, _: &Aborted<Checkout>, #[key("aborted")] aborted: &mut One<Count>) {
        aborted.or_default().0 += 1;
    }
}

#[tokio::test]
async fn a_repeated_verdict_fires_no_reaction_and_repeats_no_compensation() {
    let shop = shop_with_a_hold().await;
    let counter = shop
        .test
        .service("abort_counter", |service| service.handle(AbortCounter))
        .await;
    shop.test
        .inject(Checkout::Place, Phase::Compensate, Fault::Fail(u32::MAX));
    shop.test
        .stub(Checkout::Charge, |_| reject(Declined::default()))
        .await;
    shop.test.advance(2 * DAY).await;
    let reminders = shop
        .test
        .history()
        .into_iter()
        .filter(|event| event.payload.name == "orders.pavane.verdict.checkout");
    assert!(reminders.count() >= 3);
    assert_eq!(count(&counter, "aborted").await, 1);
    assert_eq!(shop.calls(), ["release"]);
}

struct Loyalty;

#[pavane::handlers]
impl Loyalty {
    #[guest(Checkout, compensate = take_back)]
    fn award(&self, _: &Placed, #[key("points")] points: &mut One<Count>) {
        points.or_default().0 += 1;
    }

    fn take_back(&self, #[key("points")] points: &mut One<Count>) {
        points.or_default().0 -= 1;
    }
}

#[tokio::test]
async fn a_compensation_whose_whole_handler_is_gone_is_parked_and_runs_once_it_is_back() {
    let shop = shop_with_a_hold().await;
    shop.test
        .service("loyalty", |service| service.handle(Loyalty))
        .await;
    shop.test.quiet().await;
    let without = shop.test.service("loyalty", |service| service).await;
    shop.test
        .stub(Checkout::Charge, |_| reject(Declined::default()))
        .await;
    shop.test.advance(120 * MINUTE).await;
    let parked = without.parked(9).await.unwrap().remove(0);
    assert_eq!(parked.phase, Phase::Compensate);
    assert_eq!(count(&without, "points").await, 1);

    let with = shop
        .test
        .service("loyalty", |service| service.handle(Loyalty))
        .await;
    shop.test
        .order("loyalty", Action::Retry(Target::Job(parked.job)))
        .await
        .unwrap();
    assert_eq!(count(&with, "points").await, 0);
}

#[tokio::test]
async fn a_step_that_ran_is_compensated_though_another_store_rejected_in_its_name() {
    use pavane::protocol::StepOutcome;

    let shop = shop_with_a_hold().await;
    let reserved = first_event(&shop.test, "reserved");
    let payload = pavane::Payload {
        name: "no_stock".into(),
        ..reserved.payload.clone()
    };
    let id = pavane::EventId::derived("another store", b"1");
    shop.test
        .deliver(&Envelope {
            id,
            payload,
            outcome: Some((1, StepOutcome::Rejected { begun: false })),
            ..reserved
        })
        .await;
    assert!(!shop.test.settled::<Checkout>("o").await.is_committed());
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

struct SendsOnce(Notes);

#[pavane::handlers]
impl SendsOnce {
    #[step(Authorisation::Authorise, compensate = none, at_most_once)]
    async fn send(&self) -> Outcome<Paid> {
        self.0.add("send");
        std::future::pending().await
    }
}

#[tokio::test]
async fn an_at_most_once_step_is_not_repeated_by_a_build_that_would_retry() {
    let test = Harness::new();
    let notes = Notes::default();
    let old = start_with_notes(&test, "card", SendsOnce, &notes).await;
    old.start::<Authorisation>("a", &order("")).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    start_with_notes(&test, "card", Card, &notes).await;
    let verdict = test.settled::<Authorisation>("a").await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Failed(_))));
    assert_eq!(notes.all(), ["send"]);
}
