//! Hides the values of secret fields, for tools that show events to people.

use std::collections::BTreeSet;
use std::fmt;
use std::mem;

use crate::payload::secret_fields;
use crate::{JsonTree, Payload, Topic, is_same_field};

/// What stands in for a secret value.
pub const MASK: &str = "•••";

/// An operator command that resolves a step holds the step's event in one of these fields. The
/// operator does not know which of that event's fields are secret, so all of it counts as secret.
const OPERATOR_COMMAND_MARKS: &str = "!succeeded,!rejected";

impl fmt::Debug for Payload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut masked = self.clone();
        masked.mask();
        formatter
            .debug_struct("Payload")
            .field("name", &masked.name)
            .field("version", &masked.version)
            .field("body", &masked.body)
            .field("fields", &masked.fields)
            .finish()
    }
}

impl Payload {
    /// Replaces each secret value with [`MASK`], and returns whether there was any.
    ///
    /// This covers the events that the body quotes, as an abort quotes the rejection that caused
    /// it.
    pub fn mask(&mut self) -> bool {
        !self.take_secrets().is_empty()
    }

    /// The strings and numbers that [`Self::mask`] would hide.
    pub fn secret_values(&self) -> BTreeSet<String> {
        let mut values = BTreeSet::new();
        for mut secret in self.clone().take_secrets() {
            secret.visit(&mut |value| {
                if let Some(text) = value.text() {
                    values.insert(text);
                }
            });
        }
        values
    }

    /// Masks the body, and returns the values that were taken out of it.
    fn take_secrets(&mut self) -> Vec<JsonTree> {
        let is_command = matches!(Topic::of(&self.name), Topic::OperatorCommand(_));
        if !self.has_secrets() && !self.may_quote_an_event() && !is_command {
            return Vec::new();
        }
        let Ok(mut body) = JsonTree::parse(&self.body) else {
            // Nobody can tell where the secrets in a malformed body are, so all of it is masked.
            let whole = JsonTree::string(&String::from_utf8_lossy(&self.body.0));
            self.body = JsonTree::string(MASK).to_json();
            return vec![whole];
        };

        let marks = if is_command {
            OPERATOR_COMMAND_MARKS
        } else {
            &self.fields
        };
        let mut taken = Vec::new();
        take_secret_fields(&mut body, marks, &mut taken);
        body.visit(&mut |value| take_from_quoted_event(value, &mut taken));

        if !taken.is_empty() {
            self.body = body.to_json();
        }
        taken
    }

    /// A quick test that saves parsing most bodies. A quoted [`Payload`] has a key `fields`.
    fn may_quote_an_event(&self) -> bool {
        str::from_utf8(&self.body.0).is_ok_and(|body| body.contains("\"fields\""))
    }
}

/// If `value` is a quoted [`Payload`], masks its body according to its own marks.
fn take_from_quoted_event(value: &mut JsonTree, taken: &mut Vec<JsonTree>) {
    let Some(marks) = value.get("fields").and_then(JsonTree::text) else {
        return;
    };
    let Some(body) = value.get_mut("body") else {
        return;
    };

    // A malformed body is quoted as one string, which has to be masked whole.
    let is_malformed = body.text().is_some_and(|text| text.contains(['{', '[']));
    if is_malformed && secret_fields(&marks).next().is_some() {
        taken.push(take(body));
    }
    take_secret_fields(body, &marks, taken);
}

fn take_secret_fields(body: &mut JsonTree, marks: &str, taken: &mut Vec<JsonTree>) {
    body.visit_fields(|name, value| {
        if secret_fields(marks).any(|secret| is_same_field(secret, name)) {
            taken.push(take(value));
        }
    });
}

/// Puts the mask in the place of a value, and returns the value.
fn take(value: &mut JsonTree) -> JsonTree {
    mem::replace(value, JsonTree::string(MASK))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Action, Cause, Json, RawVerdict, Resolution, Signal, Target};

    fn payload(fields: &str, body: &'static str) -> Payload {
        Payload {
            fields: fields.into(),
            ..Payload::new("paid", Json(body.into()))
        }
    }

    fn masked(mut payload: Payload) -> String {
        assert!(payload.mask());
        String::from_utf8(payload.body.0.to_vec()).unwrap()
    }

    #[test]
    fn a_secret_is_masked_at_any_depth_and_other_values_keep_every_digit() {
        let event = payload(
            "?id,!card_number",
            r#"{"all":[{"cardNumber":{"x":7}}],"id":123456789012345678901234567890}"#,
        );
        assert_eq!(event.secret_values(), BTreeSet::from(["7".to_owned()]));
        assert_eq!(
            masked(event),
            r#"{"all":[{"cardNumber":"•••"}],"id":123456789012345678901234567890}"#
        );
    }

    #[test]
    fn debug_shows_no_secret() {
        let shown = format!("{:?}", payload("!pin", r#"{"id":"order-1","pin":"4711"}"#));

        assert!(shown.contains("order-1"), "{shown}");
        assert!(!shown.contains("4711"), "{shown}");
    }

    #[test]
    fn a_body_without_secret_values_is_left_as_it_is() {
        let original = payload("!pin", r#"{ "b": 1, "fields": 2 }"#);
        let mut event = original.clone();
        assert!(!event.mask());
        assert_eq!(event, original);
    }

    #[test]
    fn an_unreadable_body_is_masked_whole() {
        assert_eq!(masked(payload("!pin", r#"{"pin":7319"#)), r#""•••""#);
    }

    #[test]
    fn a_rejection_is_masked_in_each_signal_that_quotes_it() {
        for body in [r#"{"pin":7319}"#, r#"{"pin":7319"#] {
            let cause = Cause::Rejected(payload("!pin", body));
            let signals = [
                Signal::Cancel(cause.clone()),
                Signal::CancelPivot(cause.clone()),
                Signal::Settled(RawVerdict::Abort(cause.clone())),
                Signal::Rejected {
                    step: 1,
                    begun: false,
                    cause,
                },
            ];
            for signal in signals {
                let text = masked(Payload::new(
                    "shop.pavane.saga.order.any",
                    Json::of(&signal).unwrap(),
                ));
                assert!(
                    !text.contains("7319") && serde_json::from_str::<Signal>(&text).is_ok(),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn the_event_in_an_operators_resolution_is_masked() {
        let action = Action::Resolve(
            Target::Job("j".into()),
            Resolution::Succeeded(Json(r#"{"pin":7319}"#.into())),
        );
        let text = masked(Payload::new(
            Topic::OperatorCommand("shop").name("operator"),
            Json::of(&action).unwrap(),
        ));
        assert!(!text.contains("7319"), "{text}");
    }
}
