//! Hides secret fields, and finds searchable ones. A secret never reaches the tracker's tables.

use pavane::protocol::{Envelope, JsonTree, MASK, Payload};

/// Longer values are not what anyone types into a search box.
const MAX_TERM_BYTES: usize = 256;
/// The most values by which one event can be found.
const MAX_TERMS: usize = 64;

/// Masks the event's secret fields, drops its baggage, and returns its searchable values.
pub fn mask_and_index(event: &mut Envelope) -> Vec<String> {
    event.trace.baggage.clear();
    // Masking comes first, so that a searchable field inside a secret one cannot be searched for.
    event.payload.mask();
    search_terms(&event.payload)
}

fn search_terms(payload: &Payload) -> Vec<String> {
    // A `?` in the list of marked fields marks a searchable one. Without any, parsing is spared.
    if !payload.fields.contains('?') {
        return Vec::new();
    }
    let Ok(mut body) = JsonTree::parse(&payload.body) else {
        return Vec::new();
    };
    let mut terms = Vec::new();
    body.visit_fields(|name, value| {
        if !payload.is_searchable(name) {
            return;
        }
        if let JsonTree::Array(items) = value {
            terms.extend(items.iter().filter_map(JsonTree::text));
        } else if let Some(text) = value.text() {
            terms.push(text);
        }
    });
    terms
        .into_iter()
        .filter(|term| term != MASK && term.len() <= MAX_TERM_BYTES)
        .take(MAX_TERMS)
        .collect()
}

#[cfg(test)]
mod tests {
    use pavane::protocol::{EventId, Json, Timestamp};

    use super::*;

    #[test]
    fn no_secret_can_be_searched_for() {
        let body = r#"{"card":{"holder":"Ann"},"email":"ann@example.com","holder":["Bob",7]}"#;
        let payload = Payload {
            fields: "?holder,?email,!card,!email".into(),
            ..Payload::new("paid", Json(body.into()))
        };
        let mut event = Envelope::new(
            EventId::derived("test", b"1"),
            "shop".into(),
            Timestamp::default(),
            payload,
        );
        assert_eq!(mask_and_index(&mut event), ["Bob", "7"]);
    }
}
