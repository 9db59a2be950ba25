//! Hides the secret fields of events, for whatever shows events to people.

use std::collections::BTreeSet;

use crate::{JsonTree, Payload, Topic};

/// What stands in for a secret value.
pub const MASK: &str = "•••";

/// Whether two names of a field are the same apart from case and separators, which serde's `rename_all` changes.
pub fn is_same_field(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars()
            .filter(|char| !matches!(char, '_' | '-'))
            .flat_map(char::to_lowercase)
    }
    letters(one).eq(letters(other))
}

/// The names that a list of marks, as in [`Payload::fields`], calls secret.
fn secret_names(marks: &str) -> impl Iterator<Item = &str> {
    marks.split(',').filter_map(|mark| mark.strip_prefix('!'))
}

impl Payload {
    /// The names of the fields that are marked secret.
    pub fn secret_fields(&self) -> impl Iterator<Item = &str> {
        secret_names(&self.fields)
    }

    /// Whether any field is marked secret.
    pub fn has_secrets(&self) -> bool {
        self.secret_fields().next().is_some()
    }

    /// Marks every field of this name as secret.
    pub fn mark_secret(&mut self, field: &str) {
        if !self.is_secret(field) {
            self.fields
                .push_str(if self.fields.is_empty() { "!" } else { ",!" });
            self.fields.push_str(field);
        }
    }

    /// Replaces each secret value with [`MASK`], in the body and in the events that it quotes, as a verdict quotes a
    /// rejection. Tells whether there was any.
    pub fn mask(&mut self) -> bool {
        !self.take_secrets().is_empty()
    }

    /// The strings and numbers that [`Self::mask`] would hide.
    pub fn secret_values(&self) -> BTreeSet<String> {
        let mut values = BTreeSet::new();
        for mut secret in self.clone().take_secrets() {
            secret.visit(&mut |value| values.extend(value.text()));
        }
        values
    }

    /// Masks the body, and returns what it took out.
    fn take_secrets(&mut self) -> Vec<JsonTree> {
        let is_order = matches!(Topic::of(&self.name), Topic::OperatorCommand(_));
        let may_quote = str::from_utf8(&self.body.0).is_ok_and(|body| body.contains("\"fields\""));
        if !self.has_secrets() && !may_quote && !is_order {
            return Vec::new();
        }
        let Ok(mut body) = JsonTree::parse(&self.body) else {
            // Nobody can tell where the secrets of an unreadable body are, so all of it goes.
            let whole = JsonTree::string(&String::from_utf8_lossy(&self.body.0));
            self.body = JsonTree::string(MASK).to_json();
            return vec![whole];
        };
        let mut taken = Vec::new();
        // An order that resolves a step holds the step's event, whose marks the operator does not know.
        let marks = if is_order {
            "!succeeded,!rejected"
        } else {
            &self.fields
        };
        take_fields(&mut body, marks, &mut taken);
        body.visit(&mut |quoted| {
            if let Some(marks) = quoted.get("fields").and_then(JsonTree::text)
                && let Some(body) = quoted.get_mut("body")
            {
                take_quoted(body, &marks, &mut taken);
            }
        });
        if !taken.is_empty() {
            self.body = body.to_json();
        }
        taken
    }
}

fn take_quoted(body: &mut JsonTree, marks: &str, taken: &mut Vec<JsonTree>) {
    // A malformed body is quoted as one string.
    let is_malformed = body.text().is_some_and(|text| text.contains(['{', '[']));
    if is_malformed && secret_names(marks).next().is_some() {
        taken.push(std::mem::replace(body, JsonTree::string(MASK)));
    }
    take_fields(body, marks, taken);
}

fn take_fields(body: &mut JsonTree, marks: &str, taken: &mut Vec<JsonTree>) {
    body.visit_fields(|name, value| {
        if secret_names(marks).any(|secret| is_same_field(secret, name)) {
            taken.push(std::mem::replace(value, JsonTree::string(MASK)));
        }
    });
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
        assert_eq!(Vec::from_iter(event.secret_values()), ["7"]);
        assert_eq!(
            masked(event),
            r#"{"all":[{"cardNumber":"•••"}],"id":123456789012345678901234567890}"#
        );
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
