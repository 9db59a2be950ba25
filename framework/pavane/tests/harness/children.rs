//! A large plan with parallel steps and a child saga.

use pavane::Status;

use crate::events;
use crate::fixtures::*;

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

/// Declares handlers whose steps pass their trigger's text on, and whose steps and compensations
/// note their own names.
macro_rules! noting {
    (
        $service:ident:
        $($method:ident, $undo:ident: $step:path, $trigger:ident => $output:ident;)*
    ) => {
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

noting!(First:
    a, undo_a: Big::A, Order => A;
    b, undo_b: Big::B, A => B;
    e, undo_e: Big::E, D => E;
    g, undo_g: Big::G, F => G;
);
noting!(Second:
    c, undo_c: Big::C, A => C;
    d, undo_d: Big::D, B => D;
    x, undo_x: Small::X, Ping => X;
);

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

async fn start_services() -> (Harness, Notes) {
    let test = Harness::new();
    let notes = Notes::default();
    start_with_notes(&test, "first", First, &notes).await;
    let second_notes = notes.clone();
    test.service("second", move |service| {
        service.handle(Second(second_notes.clone())).handle(Nested)
    })
    .await;
    start_with_notes(&test, "third", Third, &notes).await;
    (test, notes)
}

/// The steps that have been compensated, in order.
fn compensated(notes: &Notes) -> Vec<String> {
    notes
        .all()
        .iter()
        .filter_map(|note| note.strip_prefix("undo_"))
        .map(String::from)
        .collect()
}

#[tokio::test]
async fn a_child_takes_its_verdict_from_its_parent_and_outlasts_its_own_deadline() {
    let (test, notes) = start_services().await;
    test.inject(Big::E, Phase::Forward, Fault::Delay(MINUTE));
    test.start::<Big>("b", &order("ok")).await;
    test.advance(MINUTE / 2).await;
    assert!(!notes.all().contains(&"complete_y".into()));
    assert!(test.settled::<Big>("b").await.is_committed());
    assert_eq!(notes.all().last().unwrap().as_str(), "complete_y");
    assert!(compensated(&notes).is_empty());
    assert_eq!(test.events::<Sub>(), [Sub("from the child".into())]);
}

#[tokio::test]
async fn a_late_rejection_compensates_all_seven_earlier_actions_and_the_last_never_runs() {
    let (test, notes) = start_services().await;
    assert!(!test.run::<Big>("b", &order("no")).await.is_committed());

    let mut compensated = compensated(&notes);
    assert!(
        compensated.iter().position(|step| step == "y")
            < compensated.iter().position(|step| step == "x")
    );

    // The steps in the middle are parallel, so they may be compensated in any order.
    compensated[2..6].sort();
    assert_eq!(compensated, ["e", "d", "b", "c", "x", "y", "a"]);
    assert!(!notes.all().contains(&"g".into()));
}

#[tokio::test]
async fn if_the_first_steps_compensation_fails_the_other_six_run_and_both_errors_show() -> Result<()>
{
    let (test, notes) = start_services().await;
    test.inject(Big::A, Phase::Compensate, Fault::Fail(u32::MAX));
    test.start::<Big>("b", &order("no")).await;
    test.advance(MINUTE).await;
    assert_eq!(compensated(&notes).len(), 6);

    let status = test.status::<Big>("b").await;
    assert!(matches!(
        status,
        Status::Decided(Verdict::Aborted(Abort::Rejected(BigRejection::NoF(_))))
    ));

    let parked = test.replica("first").await.parked(9).await?;
    assert_eq!(parked[0].error, "the test made this attempt fail");
    Ok(())
}

#[tokio::test]
async fn a_childs_rejection_is_its_parents() {
    let (test, notes) = start_services().await;
    let verdict = test.run::<Big>("b", &order("child rejects")).await;
    assert!(matches!(
        verdict,
        Verdict::Aborted(Abort::Rejected(BigRejection::Sub(SmallRejection::NoY(_))))
    ));
    assert_eq!(compensated(&notes).len(), 4);
    assert!(compensated(&notes).contains(&"x".into()));
    assert!(compensated(&notes).ends_with(&["a".into()]));
}
