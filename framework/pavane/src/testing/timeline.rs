//! Writes the events of sagas as text, for a test that has failed.

use std::collections::BTreeMap;
use std::fmt::Write;

use pavane_protocol::{Envelope, RunId};

/// A simulation can have thousands of sagas. The last ones are nearest to the failure, so only
/// those are shown.
const MAX_SAGAS: usize = 10;
const MAX_BODY_CHARS: usize = 200;

/// A heading for each saga, and under it a line for each of the saga's events.
pub(super) fn render(history: &[Envelope]) -> String {
    let mut sagas: BTreeMap<RunId, Vec<&Envelope>> = BTreeMap::new();
    for event in history {
        if let Some(saga) = &event.saga {
            sagas.entry(saga.run).or_default().push(event);
        }
    }

    let mut text = String::new();
    let left_out = sagas.len().saturating_sub(MAX_SAGAS);
    for events in sagas.values().skip(left_out) {
        write_saga(&mut text, events);
    }
    text
}

fn write_saga(text: &mut String, events: &[&Envelope]) {
    let Some(first) = events.first() else {
        return;
    };
    if let Some(saga) = &first.saga {
        let _ = writeln!(text, "{} {:?}", saga.kind, saga.id);
    }

    // The owner of a saga that does not settle repeats its verdict hundreds of times, which would
    // bury all else.
    let is_repetition =
        |a: &&Envelope, b: &&Envelope| a.source == b.source && a.payload == b.payload;
    for repetitions in events.chunk_by(is_repetition) {
        let event = repetitions[0];
        let seconds = event.time.since(first.time).as_secs_f64();
        let body = String::from_utf8_lossy(&event.payload.body.0);
        let body: String = body.chars().take(MAX_BODY_CHARS).collect();
        let _ = writeln!(
            text,
            "  {seconds:>10.3}s  {:<14} {}  {body}",
            event.source, event.payload.name
        );
        if repetitions.len() > 1 {
            let _ = writeln!(
                text,
                "{:15}(and {} more of the same)",
                "",
                repetitions.len() - 1
            );
        }
    }
}
