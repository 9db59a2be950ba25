//! Sorts a saga's events for people to read.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Envelope, EventId, Timestamp};

/// Drops duplicates, and puts each event after the event that caused it. The rest of the order is
/// by time, which alone would not do, because the services' clocks differ.
pub fn causal_order(events: Vec<Envelope>) -> Vec<Envelope> {
    let mut unplaced: BTreeMap<EventId, Envelope> =
        events.into_iter().map(|event| (event.id, event)).collect();

    // An event is ready once its cause is placed, or at once if its cause is not among the events.
    let mut ready: BTreeSet<(Timestamp, EventId)> = BTreeSet::new();
    let mut effects: BTreeMap<EventId, Vec<(Timestamp, EventId)>> = BTreeMap::new();
    for event in unplaced.values() {
        let entry = (event.time, event.id);
        if let Some(cause) = event.cause
            && unplaced.contains_key(&cause)
        {
            effects.entry(cause).or_default().push(entry);
        } else {
            ready.insert(entry);
        }
    }

    let mut ordered = Vec::with_capacity(unplaced.len());
    while let Some((_, id)) = ready.pop_first() {
        if let Some(event) = unplaced.remove(&id) {
            ordered.push(event);
        }
        if let Some(caused) = effects.remove(&id) {
            ready.extend(caused);
        }
    }

    // Events are left only if their causes form a cycle.
    ordered.extend(unplaced.into_values());
    ordered
}
