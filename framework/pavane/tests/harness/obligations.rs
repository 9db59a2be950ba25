//! What a step has promised holds, whichever build is running when the verdict comes.

use pavane::Status;

use crate::fixtures::*;

/// Reserves with no second phase.
struct Takes;

#[pavane::handlers]
impl Takes {
    #[step(Checkout::Reserve, compensate = keep)]
    fn reserve(&self, placed: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved(placed.0.clone()))
    }
}

/// Undoes by the output, which [`Inventory`] never reads.
struct Recalls(Notes);

#[pavane::handlers]
impl Recalls {
    #[step(Checkout::Reserve, compensate = release)]
    fn reserve(&self, placed: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved(placed.0.clone()))
    }

    fn release(&self, reserved: Option<&Reserved>) {
        self.0.add(format!("release {reserved:?}"));
    }
}

/// A saga whose Reserve has run, and whose Charge has no service yet.
async fn with_a_hold() -> Shop {
    let shop = Shop::half_open().await;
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
    let notes = shop.notes.clone();
    shop.test
        .service("inventory", move |service| {
            service.handle(Inventory(notes.clone()))
        })
        .await;
}

#[tokio::test]
async fn a_completion_waits_through_a_rollback_for_a_build_that_has_it() {
    let shop = with_a_hold().await;
    shop.test
        .service("inventory", |service| service.handle(Takes))
        .await;
    shop.payments().await;
    shop.test.advance(MINUTE).await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Decided(Verdict::Committed)
    ));
    deploy_inventory(&shop).await;
    assert!(shop.test.settled::<Checkout>("o").await.is_committed());
    assert_eq!(shop.deeds(), ["charge", "confirm", "sell"]);
}

#[tokio::test]
async fn a_completion_that_no_build_has_is_parked_and_never_announced() {
    let shop = with_a_hold().await;
    let inventory = shop
        .test
        .service("inventory", |service| service.handle(Takes))
        .await;
    shop.payments().await;
    shop.test.advance(120 * MINUTE).await;
    let parked = inventory.parked(9).await.unwrap();
    assert_eq!(
        Vec::from_iter(parked.iter().map(|it| (it.saga.as_deref(), it.phase))),
        [(Some("o"), Phase::Complete)]
    );
    assert!(
        parked[0].error.contains("this build has no method"),
        "{}",
        parked[0].error
    );
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Decided(_)
    ));
}

#[tokio::test]
async fn an_undo_waits_through_a_rollback_for_a_build_that_has_it() {
    let shop = with_a_hold().await;
    shop.test
        .service("inventory", |service| service.handle(Takes))
        .await;
    shop.test
        .stub(Checkout::Charge, |_| reject(Declined::default()))
        .await;
    shop.test.advance(MINUTE).await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Decided(Verdict::Aborted(_))
    ));
    deploy_inventory(&shop).await;
    shop.test.settled::<Checkout>("o").await;
    assert_eq!(
        count(&shop.test.replica("inventory").await, "held").await,
        0
    );
}

#[tokio::test]
async fn a_new_build_does_not_undo_what_an_old_one_never_held() {
    let shop = Shop::half_open().await;
    shop.test
        .service("inventory", |service| service.handle(Takes))
        .await;
    shop.test.start::<Checkout>("o", &order("declined")).await;
    assert_eq!(shop.test.events::<Reserved>().len(), 1);
    deploy_inventory(&shop).await;
    shop.payments().await;
    assert!(!shop.test.settled::<Checkout>("o").await.is_committed());
    assert_eq!(shop.deeds(), ["charge", "cancel"]);
}

#[tokio::test]
async fn a_compensation_that_is_deployed_later_gets_the_output() {
    let shop = with_a_hold().await;
    let notes = shop.notes.clone();
    shop.test
        .service("inventory", move |service| {
            service.handle(Recalls(notes.clone()))
        })
        .await;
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

struct Sells;

#[pavane::handlers]
impl Sells {
    #[step(Short::Reserve, compensate = none)]
    fn sell(&self, #[key("sold")] sold: &mut One<Count>) -> Outcome<Reserved> {
        sold.or_default().0 += 1;
        Ok(Reserved::default())
    }
}

#[tokio::test]
async fn a_former_pivot_does_not_run_in_a_plan_that_may_undo_it() {
    let shop = Shop::half_open().await;
    let inventory = shop
        .test
        .service("inventory", |service| service.handle(Sells))
        .await;
    shop.payments().await;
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
    let (test, notes) = (Harness::new(), Notes::default());
    let shared = notes.clone();
    test.service("card", move |service| service.handle(Card(shared.clone())))
        .await;
    assert!(
        test.run::<Authorisation>("a", &order(""))
            .await
            .is_committed()
    );
    assert_eq!(notes.all(), ["nothing to pay"]);
}

struct Mourner;

#[pavane::handlers]
impl Mourner {
    #[on]
    fn aborted(&self, _: &Aborted<Checkout>, #[key("aborted")] aborted: &mut One<Count>) {
        aborted.or_default().0 += 1;
    }
}

#[tokio::test]
async fn a_verdict_that_is_said_again_fires_no_reaction_and_repeats_no_undo() {
    let shop = with_a_hold().await;
    let mourner = shop
        .test
        .service("mourner", |service| service.handle(Mourner))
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
        .filter(|it| it.payload.name == "orders.pavane.verdict.checkout");
    assert!(reminders.count() >= 3);
    assert_eq!(
        (count(&mourner, "aborted").await, shop.deeds()),
        (1, vec!["release".into()])
    );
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
async fn an_undo_whose_whole_handler_is_gone_is_parked_and_runs_once_it_is_back() {
    let shop = with_a_hold().await;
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
    assert_eq!(
        (parked.phase, count(&without, "points").await),
        (Phase::Compensate, 1)
    );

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
async fn a_step_that_ran_is_undone_though_another_store_rejected_in_its_name() {
    use pavane::protocol::StepOutcome;

    let shop = with_a_hold().await;
    let reserved = shop
        .test
        .history()
        .into_iter()
        .find(|event| event.payload.name == "reserved")
        .unwrap();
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
async fn an_only_attempt_stays_the_only_one_under_a_build_that_would_retry() {
    let (test, notes) = (Harness::new(), Notes::default());
    let [first, second] = [notes.clone(), notes.clone()];
    let old = test
        .service("card", move |service| {
            service.handle(SendsOnce(first.clone()))
        })
        .await;
    old.start::<Authorisation>("a", &order("")).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    test.service("card", move |service| service.handle(Card(second.clone())))
        .await;
    assert!(matches!(
        test.settled::<Authorisation>("a").await,
        Verdict::Aborted(Abort::Failed(_))
    ));
    assert_eq!(notes.all(), ["send"]);
}
