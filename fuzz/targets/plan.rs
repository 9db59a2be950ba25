//! Checks that no text makes the plan parser panic, and that every plan which it accepts is sound.

#![no_main]

use pavane::protocol::Plan;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(plan) = text.parse::<Plan>() else {
        return;
    };
    let again: Plan = plan.as_str().parse().unwrap();
    assert_eq!(again.steps(), plan.steps());
    assert!(!plan.last_steps().is_empty());
    assert!(plan.all().covers(plan.watched_by_owner()));
});
