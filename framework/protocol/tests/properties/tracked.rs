//! What an observer makes of a saga's events.

use pavane_protocol::{Envelope, Status, StepSet, StepState, TrackedSaga, causal_order};
use proptest::prelude::*;

use crate::fixtures::{aborted_saga, seeded};

fn track(events: &[Envelope]) -> TrackedSaga {
    let mut tracked = TrackedSaga::new(events[0].saga.clone().unwrap());
    for event in events {
        tracked.fold(event);
    }
    tracked
}

#[test]
fn the_status_follows_each_event() {
    let events = aborted_saga();
    let statuses: Vec<Status> = (1..=events.len())
        .map(|count| track(&events[..count]).status())
        .collect();
    let expected = [
        Status::Running,
        Status::Running,
        Status::Running,
        Status::Compensating,
        Status::NeedsAttention,
        Status::Compensating,
        Status::Compensating,
        Status::Compensated,
    ];
    assert_eq!(statuses, expected);
}

#[test]
fn a_saga_waits_for_the_next_step_and_after_an_abort_for_the_last_that_ran() {
    let events = aborted_saga();
    assert_eq!(track(&events[..2]).waiting_for(), StepSet::of(2));
    assert_eq!(track(&events[..4]).waiting_for(), StepSet::of(1));
}

#[test]
fn after_an_abort_each_step_shows_how_far_it_got() {
    let tracked = track(&aborted_saga());
    assert_eq!(tracked.state(0), StepState::Compensated);
    assert_eq!(tracked.state(1), StepState::Compensated);
    assert_eq!(tracked.state(2), StepState::Rejected);
    assert_eq!(tracked.state(3), StepState::Cancelled);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_order_with_duplicates_gives_the_same_result(count in 1usize..=8, seed: u64) {
        let events = &aborted_saga()[..count];
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shuffled = Vec::new();
        for event in events {
            let copies = random.usize(1..4);
            shuffled.extend(vec![event.clone(); copies]);
        }
        random.shuffle(&mut shuffled);

        prop_assert_eq!(track(&shuffled), track(events));
        prop_assert_eq!(causal_order(shuffled), events);
    }
}
