//! Plans and their text.

use pavane_protocol::{Plan, StepSet};
use proptest::prelude::*;

use crate::fixtures::seeded;

/// The text of a plan in which each step follows the one before.
fn chain(length: usize) -> String {
    let mut text = "S0".to_owned();
    for index in 1..length {
        let parents = 1u64 << (index - 1);
        text += &format!(",S{index}:{parents:x}");
    }
    text
}

#[test]
fn a_plan_may_have_64_steps_and_no_more() {
    let longest: Plan = chain(64).parse().unwrap();
    assert_eq!(longest.last_steps(), StepSet::of(63));

    let error = chain(65).parse::<Plan>().unwrap_err();
    assert!(error.to_string().contains("1 to 64 steps"), "{error}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_plan_that_parses_reads_back_the_same(
        text in "!?[A-C](,[A-D]:[0-9a-f]{1,2}!?(@[0-9]{1,3})?){0,3}",
    ) {
        if let Ok(plan) = text.parse::<Plan>() {
            let again: Plan = plan.as_str().parse().unwrap();
            prop_assert_eq!(again.steps(), plan.steps());
            prop_assert_eq!(plan.descendants(0), plan.all() - StepSet::of(0));
        }
    }
}
