//! Handlers that ask to be tried again later.

use std::time::{Duration, SystemTime};

use pavane::Failure;

use crate::fixtures::*;

const PAUSE: Duration = Duration::from_secs(2);

saga! {
    Payout(deadline = "1min") {
        Pay: Order => Paid;
    }
}

/// The order says how many calls are put off.
fn call(notes: &Notes, order: &Order, call: &Call) -> Outcome<Paid> {
    let millis = call
        .now()
        .duration_since(SystemTime::UNIX_EPOCH)?
        .as_millis();
    notes.add(format_args!("{} {millis}", call.attempt()));
    if notes.all().len() <= order.0.parse()? {
        return Err(Failure::retry_after(PAUSE, "too many requests").into());
    }
    Ok(Paid::default())
}

struct Patient(Notes);

#[pavane::handlers]
impl Patient {
    #[step(Payout::Pay, compensate = refund, attempts = 1)]
    async fn pay(&self, order: &Order, details: &Call) -> Outcome<Paid> {
        call(&self.0, order, details)
    }

    async fn refund(&self) {
        self.0.add("refund");
    }
}

struct Once(Notes);

#[pavane::handlers]
impl Once {
    #[step(Payout::Pay, compensate = refund, at_most_once)]
    async fn pay(&self, order: &Order, details: &Call) -> Outcome<Paid> {
        call(&self.0, order, details)
    }

    async fn refund(&self) {
        self.0.add("refund");
    }
}

async fn pay<H: pavane::Handlers>(
    handlers: fn(Notes) -> H,
    put_off: u32,
) -> (Verdict<Payout>, Vec<String>) {
    let notes = Notes::default();
    let test = Harness::new();
    let noted = notes.clone();
    test.service("bank", move |service| {
        service.handle(handlers(noted.clone()))
    })
    .await;
    let verdict = test.run::<Payout>("p", &Order(put_off.to_string())).await;
    (verdict, notes.all())
}

#[tokio::test]
async fn each_pause_is_kept_and_uses_no_attempt() {
    let (verdict, notes) = pay(Patient, 5).await;
    assert!(verdict.is_committed());
    let (attempts, times): (Vec<_>, Vec<_>) = notes
        .iter()
        .map(|note| note.split_once(' ').unwrap())
        .unzip();
    assert_eq!(attempts, ["1"; 6]);
    let times = Vec::from_iter(
        times
            .iter()
            .map(|millis| Duration::from_millis(millis.parse().unwrap())),
    );
    assert!(
        times
            .windows(2)
            .all(|pair| (PAUSE..2 * PAUSE).contains(&(pair[1] - pair[0]))),
        "{times:?}"
    );
}

#[tokio::test]
async fn the_deadline_ends_the_pauses_and_the_call_is_compensated() {
    let (verdict, notes) = pay(Patient, u32::MAX).await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Deadline)));
    assert_eq!(notes.last().unwrap(), "refund");
}

#[tokio::test]
async fn an_at_most_once_step_is_not_called_again() {
    let (verdict, notes) = pay(Once, 1).await;
    assert!(!verdict.is_committed());
    assert_eq!(notes[1..], ["refund"]);
}
