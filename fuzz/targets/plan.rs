#![no_main]

use pavane::protocol::Plan;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(plan) = text.parse::<Plan>() {
        assert_eq!(plan.as_str().parse::<Plan>().unwrap().steps(), plan.steps());
        assert!(!plan.last_steps().is_empty() && plan.all().covers(plan.watched_by_owner()));
    }
});
