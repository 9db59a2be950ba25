//! Verdicts, fences, pivots, children and guests.

use std::time::Duration;

use pavane::{Cancellation, Error, Finish, Status};

use crate::events;
use crate::fixtures::*;

#[tokio::test]
async fn a_commit_completes_every_step_once_however_often_events_come() {
    let (shop, _) = Shop::open().await;
    assert!(shop.run("ok").await.is_committed());
    shop.test.redeliver_all().await;
    assert_eq!(shop.deeds(), ["charge", "confirm", "sell"]);
    assert_eq!(count(&shop.inventory, "held").await, 1);
}

#[tokio::test]
async fn a_rejection_undoes_the_steps_above_it_from_the_bottom_up() {
    let (shop, _) = Shop::open().await;
    let verdict = shop.run("declined").await;
    assert!(
        matches!(verdict, Verdict::Aborted(Abort::Rejected(CheckoutRejection::Declined(Declined(why)))) if why == "no funds")
    );
    shop.test.redeliver_all().await;
    assert_eq!(shop.deeds(), ["charge", "release", "cancel"]);
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

#[tokio::test]
async fn a_rejection_or_a_skip_drops_what_the_step_did() {
    let (shop, _) = Shop::open().await;
    assert!(!shop.run("no stock").await.is_committed());
    assert!(shop.run("skip").await.is_committed());
    assert_eq!(shop.deeds(), ["cancel", "charge", "confirm"]);
    assert_eq!(
        (
            count(&shop.inventory, "held").await,
            shop.test.events::<Ping>()
        ),
        (0, vec![])
    );
}

#[tokio::test]
async fn late_request_after_cancel_does_nothing() {
    let shop = Shop::half_open().await;
    shop.test.start::<Checkout>("o", &order("ok")).await;
    shop.test.advance(2 * MINUTE).await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Decided(Verdict::Aborted(Abort::Deadline))
    ));
    assert_eq!(
        notices(&shop.test, "overdue"),
        [serde_json::json!({ "overdue": [0, 1, 2] })]
    );

    // Payments starts only now, and finds the request and the abort both waiting.
    shop.payments().await;
    shop.test.settled::<Checkout>("o").await;
    shop.test.redeliver_all().await;
    assert_eq!(shop.deeds(), ["release", "cancel"]);
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

#[tokio::test]
async fn a_cancel_that_overtakes_the_start_forestalls_it() {
    let (shop, _) = Shop::open().await;
    assert_eq!(
        shop.orders.cancel::<Checkout>("o", "changed my mind").await,
        Ok(Cancellation::Unknown)
    );
    assert!(matches!(
        shop.test.run::<Checkout>("o", &order("ok")).await,
        Verdict::Aborted(Abort::Requested { .. })
    ));
    assert!(shop.deeds().is_empty());
}

#[tokio::test]
async fn an_id_names_one_saga_until_it_is_started_again_or_forgotten() -> Result<()> {
    let (shop, _) = Shop::open().await;
    let (declined, fine) = (order("declined"), order("ok"));
    let (first, second) = tokio::try_join!(
        shop.orders.start::<Checkout>("o", &declined),
        shop.orders.start::<Checkout>("o", &declined)
    )?;
    assert_eq!(
        (first.token(), first.is_new(), second.is_new()),
        (second.token(), true, false)
    );
    assert!(matches!(
        shop.orders.start::<Checkout>("o", &fine).await,
        Err(Error::Conflict(_))
    ));
    assert!(!second.settled().await?.is_committed());

    assert!(
        shop.orders
            .start::<Checkout>("o", &fine)
            .again()
            .await?
            .settled()
            .await?
            .is_committed()
    );
    assert!(
        !shop
            .orders
            .start::<Checkout>("o", &fine)
            .again()
            .await?
            .is_new()
    );
    assert_eq!(
        shop.orders.cancel::<Checkout>("o", "too late").await?,
        Cancellation::TooLate
    );
    shop.test.advance(7 * DAY).await;
    assert!(shop.orders.status::<Checkout>("o").await?.is_some());
    shop.test.advance(2 * DAY).await;
    assert!(shop.orders.status::<Checkout>("o").await?.is_none());
    Ok(())
}

#[tokio::test]
async fn a_steps_record_outlives_the_horizon_while_its_saga_is_open() -> Result<()> {
    let (shop, _) = Shop::open().await;
    shop.orders
        .start::<Checkout>("o", &order("wait"))
        .deadline(30 * DAY)
        .await?;
    shop.test.advance(29 * DAY).await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Running
    ));
    assert!(shop.orders.vitals().await?.oldest_saga_age > (28 * DAY).as_secs_f64());
    shop.test.settled::<Checkout>("o").await;
    assert_eq!(shop.deeds(), ["charge", "refund", "release", "cancel"]);
    Ok(())
}

#[tokio::test]
async fn a_participant_can_ask_for_an_abort() {
    let (shop, _) = Shop::open().await;
    assert!(
        matches!(shop.run("abort").await, Verdict::Aborted(Abort::Requested { by, why }) if by == "inventory" && why == "it looks like fraud")
    );
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

events!(Shipped = "shipped");

saga! {
    Sale(deadline = "30s") {
        Place:  Order  => Placed;
        Charge: Placed => Paid | Declined, pivot;
        Ship:   Paid   => Shipped;
    }
}

saga! {
    Timed {
        Place:  Order  => Placed;
        Charge: Placed => Paid | Declined, deadline = "500ms";
    }
}

struct Seller(Notes);

#[pavane::handlers]
impl Seller {
    #[step(Sale::Place, Timed::Place, complete = confirm, compensate = cancel)]
    fn place(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn confirm(&self) {
        self.0.add("confirm");
    }

    fn cancel(&self) {
        self.0.add("cancel");
    }

    #[step(Sale::Ship, compensate = none, attempts = 2)]
    fn ship(&self, _: &Paid) -> Outcome<Shipped> {
        Ok(Shipped::default())
    }
}

struct Till;

#[pavane::handlers]
impl Till {
    #[step(Sale::Charge, Timed::Charge, compensate = none)]
    async fn charge(&self, placed: &Placed, call: &Call) -> Deferred<Paid, Declined> {
        match (placed.0.as_str(), call.attempt()) {
            ("wait", _) => wait(),
            ("lost, then declined", 1) => Err("connection reset")?,
            ("lost, then declined", _) => reject(Declined::default()),
            _ => Ok(Paid::default()),
        }
    }
}

async fn seller(test: &Harness) -> (Service, Notes) {
    let notes = Notes::default();
    let its_notes = notes.clone();
    (
        test.service("seller", move |service| {
            service.handle(Seller(its_notes.clone()))
        })
        .await,
        notes,
    )
}

#[tokio::test]
async fn a_pivot_that_has_not_begun_rejects_when_asked() -> Result<()> {
    let test = Harness::new();
    let (seller, notes) = seller(&test).await;
    test.start::<Sale>("s", &order("ok")).await;
    assert_eq!(
        seller.cancel::<Sale>("s", "stop").await?,
        Cancellation::Pending
    );
    test.quiet().await;
    test.service("till", |service| service.handle(Till)).await;
    assert!(matches!(
        test.settled::<Sale>("s").await,
        Verdict::Aborted(Abort::Requested { .. })
    ));
    assert_eq!(
        (notes.all(), test.events::<Paid>()),
        (vec!["cancel".into()], vec![])
    );
    Ok(())
}

#[tokio::test]
async fn a_pivot_that_has_begun_succeeds_or_parks() -> Result<()> {
    let test = Harness::new();
    let ((seller, notes), till) = (
        seller(&test).await,
        test.service("till", |service| service.handle(Till)).await,
    );
    test.start::<Sale>("waits", &order("wait")).await;
    test.start::<Sale>("rejects", &order("lost, then declined"))
        .await;
    test.advance(5 * MINUTE).await;
    assert!(notes.all().is_empty());
    assert_eq!(
        till.parked(9)
            .await?
            .iter()
            .map(|it| it.saga.as_deref())
            .collect::<Vec<_>>(),
        [Some("rejects")]
    );

    // Past the pivot a step is tried for as long as it takes, whatever its `attempts`.
    test.inject(Sale::Ship, Phase::Forward, Fault::Fail(30));
    let token = seller.saga::<Sale>("waits").await?.unwrap().token();
    assert_eq!(
        till.finish(Sale::Charge, token, Ok(Paid::default()))
            .await?,
        Finish::Accepted
    );
    test.quiet().await;
    assert_eq!(
        seller.cancel::<Sale>("waits", "stop").await?,
        Cancellation::TooLate
    );
    assert!(test.settled::<Sale>("waits").await.is_committed());
    Ok(())
}

#[tokio::test]
async fn a_step_slower_than_its_deadline_brings_one_compensation_and_no_completion() {
    let test = Harness::new();
    let (_, notes) = seller(&test).await;
    test.service("till", |service| service.handle(Till)).await;
    assert!(
        test.run::<Timed>("quick", &order("ok"))
            .await
            .is_committed()
    );
    test.inject(
        Timed::Charge,
        Phase::Forward,
        Fault::Delay(Duration::from_secs(2)),
    );
    assert!(matches!(
        test.run::<Timed>("slow", &order("ok")).await,
        Verdict::Aborted(Abort::Deadline)
    ));
    assert_eq!(notes.all(), ["confirm", "cancel"]);
}

events!(
    A = "a",
    B = "b",
    C = "c",
    Sub = "sub",
    X = "x",
    Y = "y",
    D = "d",
    E = "e",
    F = "f",
    G = "g",
    NoF = "no_f",
    NoY = "no_y"
);

saga! {
    Big {
        A: Order => A;
        B: A => B;
        C: A => C;
        Sub: A => Sub, child = Small;
        D: B + C after Sub => D;
        E: D => E;
        F: E => F | NoF;
        G: F => G;
    }
}

saga! {
    Small(deadline = "10s") {
        X: Ping => X;
        Y: X => Y | NoY;
    }
}

macro_rules! noting {
    ($service:ident: $($method:ident, $undo:ident: $step:path, $trigger:ident => $output:ident;)*) => {
        struct $service(Notes);

        #[pavane::handlers]
        impl $service {
            $(
                #[step($step, compensate = $undo, attempts = 2)]
                fn $method(&self, trigger: &$trigger) -> Outcome<$output> {
                    self.0.add(stringify!($method));
                    Ok($output(trigger.0.clone()))
                }

                fn $undo(&self) {
                    self.0.add(stringify!($undo));
                }
            )*
        }
    };
}

noting!(First: a, undo_a: Big::A, Order => A; b, undo_b: Big::B, A => B; e, undo_e: Big::E, D => E; g, undo_g: Big::G, F => G;);
noting!(Second: c, undo_c: Big::C, A => C; d, undo_d: Big::D, B => D; x, undo_x: Small::X, Ping => X;);

struct Nested;

#[pavane::handlers]
impl Nested {
    #[step(Big::Sub, then = made)]
    fn sub(&self, a: &A) -> Child<Small, Sub> {
        Ok(Ping(a.0.clone()))
    }

    fn made(&self, y: &Y) -> Result<Sub> {
        Ok(Sub(y.0.clone()))
    }
}

struct Third(Notes);

#[pavane::handlers]
impl Third {
    #[step(Small::Y, complete = complete_y, compensate = undo_y)]
    fn y(&self, x: &X) -> Outcome<Y, NoY> {
        if x.0 == "child rejects" {
            reject(NoY::default())
        } else {
            Ok(Y("from the child".into()))
        }
    }

    fn complete_y(&self) {
        self.0.add("complete_y");
    }

    fn undo_y(&self) {
        self.0.add("undo_y");
    }

    #[step(Big::F, compensate = none)]
    fn f(&self, e: &E) -> Outcome<F, NoF> {
        if e.0 == "ok" {
            Ok(F::default())
        } else {
            reject(NoF::default())
        }
    }
}

async fn big() -> (Harness, Notes) {
    let (test, notes) = (Harness::new(), Notes::default());
    let [a, b, c] = [(); 3].map(|()| notes.clone());
    test.service("first", move |service| service.handle(First(a.clone())))
        .await;
    test.service("second", move |service| {
        service.handle(Second(b.clone())).handle(Nested)
    })
    .await;
    test.service("third", move |service| service.handle(Third(c.clone())))
        .await;
    (test, notes)
}

fn undone(notes: &Notes) -> Vec<String> {
    notes
        .all()
        .iter()
        .filter_map(|note| note.strip_prefix("undo_"))
        .map(String::from)
        .collect()
}

#[tokio::test]
async fn a_child_takes_its_verdict_from_its_parent_and_outlasts_its_own_deadline() {
    let (test, notes) = big().await;
    test.inject(Big::E, Phase::Forward, Fault::Delay(MINUTE));
    test.start::<Big>("b", &order("ok")).await;
    test.advance(MINUTE / 2).await;
    assert!(!notes.all().contains(&"complete_y".into()));
    assert!(test.settled::<Big>("b").await.is_committed());
    assert_eq!(
        (notes.all().last().unwrap().as_str(), undone(&notes)),
        ("complete_y", vec![])
    );
    assert_eq!(test.events::<Sub>(), [Sub("from the child".into())]);
}

#[tokio::test]
async fn a_late_rejection_undoes_all_seven_earlier_actions_and_the_last_never_runs() {
    let (test, notes) = big().await;
    assert!(!test.run::<Big>("b", &order("no")).await.is_committed());
    let mut undone = undone(&notes);
    assert!(
        undone.iter().position(|step| step == "y") < undone.iter().position(|step| step == "x")
    );
    undone[2..6].sort();
    assert_eq!(undone, ["e", "d", "b", "c", "x", "y", "a"]);
    assert!(!notes.all().contains(&"g".into()));
}

#[tokio::test]
async fn if_the_first_undo_fails_too_six_are_undone_and_both_errors_show() -> Result<()> {
    let (test, notes) = big().await;
    test.inject(Big::A, Phase::Compensate, Fault::Fail(u32::MAX));
    test.start::<Big>("b", &order("no")).await;
    test.advance(MINUTE).await;
    assert_eq!(undone(&notes).len(), 6);
    assert!(matches!(
        test.status::<Big>("b").await,
        Status::Decided(Verdict::Aborted(Abort::Rejected(BigRejection::NoF(_))))
    ));
    assert_eq!(
        test.replica("first").await.parked(9).await?[0].error,
        "the test made this attempt fail"
    );
    Ok(())
}

#[tokio::test]
async fn a_childs_rejection_is_its_parents() {
    let (test, notes) = big().await;
    let verdict = test.run::<Big>("b", &order("child rejects")).await;
    assert!(matches!(
        verdict,
        Verdict::Aborted(Abort::Rejected(BigRejection::Sub(SmallRejection::NoY(_))))
    ));
    assert_eq!(undone(&notes).len(), 4);
    assert!(undone(&notes).contains(&"x".into()) && undone(&notes).ends_with(&["a".into()]));
}

struct Loyalty(Notes);

#[pavane::handlers]
impl Loyalty {
    #[guest(Checkout, complete = award, compensate = withdraw)]
    fn promise(&self, _: &Reserved, call: &Call) {
        self.0.add(format!("promise {}", call.saga_id()));
    }

    fn award(&self, _: &Reserved, call: &Call) {
        self.0.add(format!("award {}", call.saga_id()));
    }

    fn withdraw(&self, call: &Call) {
        self.0.add(format!("withdraw {}", call.saga_id()));
    }

    #[on]
    fn settled(&self, saga: &Settled<Checkout>, #[key("committed")] committed: &mut One<Count>) {
        committed.or_default().0 += i64::from(saga.verdict().is_committed());
    }
}

#[tokio::test]
async fn a_guest_follows_the_verdict_whether_it_comes_before_or_after_its_event() {
    let ((shop, _), notes) = (Shop::open().await, Notes::default());
    shop.run("ok").await;
    shop.run("declined").await;
    let its_notes = notes.clone();
    let loyalty = shop
        .test
        .service("loyalty", move |service| {
            service.handle(Loyalty(its_notes.clone()))
        })
        .await;
    shop.test.quiet().await;
    shop.run("wait").await;
    shop.test.redeliver_all().await;
    assert_eq!(
        notes.all(),
        ["promise ok", "award ok", "promise wait", "withdraw wait"]
    );
    assert_eq!(count(&loyalty, "committed").await, 1);
}

struct Impatient(Notes);

#[pavane::handlers]
impl Impatient {
    #[step(Checkout::Reserve, compensate = release, early)]
    fn reserve(&self, _: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved::default())
    }

    fn release(&self) {
        self.0.add("release");
    }
}

#[tokio::test]
async fn an_early_compensation_does_not_wait_for_a_silent_service_but_its_settlement_does() {
    let shop = Shop::half_open().await;
    let notes = shop.notes.clone();
    shop.test
        .service("inventory", move |service| {
            service.handle(Impatient(notes.clone()))
        })
        .await;
    shop.test.start::<Checkout>("o", &order("ok")).await;
    shop.test.advance(MINUTE).await;
    assert_eq!(shop.deeds(), ["release"]);
    shop.payments().await;
    shop.test.settled::<Checkout>("o").await;
    assert_eq!(shop.deeds(), ["release", "cancel"]);
}

#[tokio::test]
async fn another_teams_step_can_be_stubbed() {
    let shop = Shop::half_open().await;
    shop.test
        .stub(Checkout::Charge, |call| {
            if call.saga_id() == "ok" {
                Ok(Paid::default())
            } else {
                reject(Declined::default())
            }
        })
        .await;
    assert!(shop.run("ok").await.is_committed() && !shop.run("other").await.is_committed());
    assert!(
        shop.test
            .timeline()
            .contains("orders.pavane.saga.checkout.aborted")
    );
}

#[tokio::test]
async fn a_commit_that_is_also_the_end_is_one_event_and_settles_once() {
    let (shop, _) = Shop::open().await;
    let loyalty = shop
        .test
        .service("loyalty", |service| {
            service.handle(Loyalty(Notes::default()))
        })
        .await;
    // With Reserve skipped, only the owner has anything to complete.
    assert!(shop.run("skip").await.is_committed());
    shop.test.redeliver_all().await;
    assert_eq!(
        (
            notices(&shop.test, "committed").len(),
            notices(&shop.test, "ended").len()
        ),
        (1, 0)
    );
    assert_eq!(count(&loyalty, "committed").await, 1);
    let manifest = &notices(&shop.test, "manifest").pop().unwrap()["manifest"];
    let settled = manifest["handlers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "on:checkout.ended")
        .unwrap();
    assert_eq!(settled["events"][0], "*.pavane.saga.checkout.committed");
}
