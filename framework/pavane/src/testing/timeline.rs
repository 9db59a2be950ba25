//! Events as text, for a failed test.

use std::collections::BTreeMap;
use std::fmt::Write;

use pavane_protocol::{Envelope, Timestamp};

/// A storm has thousands of sagas, and the last ones are nearest to the failure.
const MOST_SAGAS: usize = 10;
const MOST_BODY_CHARS: usize = 200;

pub(super) fn write(history: &[Envelope]) -> String {
    let mut sagas = BTreeMap::<_, Vec<&Envelope>>::new();
    history
        .iter()
        .filter_map(|event| Some((event.saga.as_ref()?.run, event)))
        .for_each(|(run, event)| sagas.entry(run).or_default().push(event));
    let mut text = String::new();
    for events in sagas.values().skip(sagas.len().saturating_sub(MOST_SAGAS)) {
        let began = events
            .first()
            .map_or(Timestamp::default(), |first| first.time);
        events
            .first()
            .and_then(|first| first.saga.as_ref())
            .inspect(|saga| _ = writeln!(text, "{} {:?}", saga.kind, saga.id));
        for event in events {
            let body = String::from_iter(
                String::from_utf8_lossy(&event.payload.body.0)
                    .chars()
                    .take(MOST_BODY_CHARS),
            );
            let _ = writeln!(
                text,
                "  {:>10.3}s  {:<14} {}  {body}",
                event.time.since(began).as_secs_f64(),
                event.source,
                event.payload.name
            );
        }
    }
    text
}
