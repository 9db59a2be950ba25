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

/// Notes the attempt and the time. The text of the order says how many calls ask for a pause.
fn call_provider(notes: &Notes, order: &Order, call: &Call) -> Outcome<Paid> {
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

struct Retrying(Notes);

#[pavane::handlers]
impl Retrying {
    #[step(Payout::Pay, compensate = refund, attempts = 1)]
    async fn pay(&self, order: &Order, call: &Call) -> Outcome<Paid> {
        call_provider(&self.0, order, call)
    }

    async fn refund(&self) {
        self.0.add("refund");
    }
}

struct AtMostOnce(Notes);

#[pavane::handlers]
impl AtMostOnce {
    #[step(Payout::Pay, compensate = refund, at_most_once)]
    async fn pay(&self, order: &Order, call: &Call) -> Outcome<Paid> {
        call_provider(&self.0, order, call)
    }

    async fn refund(&self) {
        self.0.add("refund");
    }
}

async fn pay<H: pavane::Handlers>(
    handlers: fn(Notes) -> H,
    pauses: u32,
) -> (Verdict<Payout>, Vec<String>) {
    let notes = Notes::default();
    let test = Harness::new();
    start_with_notes(&test, "bank", handlers, &notes).await;
    let verdict = test.run::<Payout>("p", &Order(pauses.to_string())).await;
    (verdict, notes.all())
}

#[tokio::test]
async fn each_pause_is_kept_and_uses_no_attempt() {
    let (verdict, notes) = pay(Retrying, 5).await;
    assert!(verdict.is_committed());

    let (attempts, times): (Vec<_>, Vec<_>) = notes
        .iter()
        .map(|note| note.split_once(' ').unwrap())
        .unzip();
    assert_eq!(attempts, ["1"; 6]);

    let times: Vec<_> = times
        .iter()
        .map(|millis| Duration::from_millis(millis.parse().unwrap()))
        .collect();
    assert!(
        times
            .windows(2)
            .all(|pair| (PAUSE..2 * PAUSE).contains(&(pair[1] - pair[0]))),
        "{times:?}"
    );
}

#[tokio::test]
async fn the_deadline_ends_the_pauses_and_the_call_is_compensated() {
    let (verdict, notes) = pay(Retrying, u32::MAX).await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Deadline)));
    assert_eq!(notes.last().unwrap(), "refund");
}

#[tokio::test]
async fn an_at_most_once_step_is_not_called_again() {
    let (verdict, notes) = pay(AtMostOnce, 1).await;
    assert!(!verdict.is_committed());
    assert_eq!(notes[1..], ["refund"]);
}
