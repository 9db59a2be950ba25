//! Keeps the values of secret fields out of the failures of handlers.
//!
//! Such a value gets into a message as the key of an entity, or through an error of a database or
//! another library.

use std::cmp::Reverse;

use pavane_protocol::{MASK, Payload};

use super::call::Call;
use super::failure::Failure;
use super::method::Prepared;
use super::outcome::Result;

/// A value of at least this length does not turn up inside a longer word by chance.
const DISTINCTIVE_BYTES: usize = 6;

/// Wraps a method, so that none of its failures quotes a secret field of the events that it got.
pub(super) fn masking_errors<F>(
    prepare: F,
) -> impl Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static
where
    F: Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static,
{
    move |call, payloads| {
        if !payloads.iter().any(Payload::has_secrets) {
            return prepare(call, payloads);
        }

        let mut prepared = prepare(call, payloads).map_err(|failure| mask(failure, payloads))?;
        let keys = std::mem::take(&mut prepared.keys);
        let payloads = payloads.to_vec();
        Ok(Prepared::new(keys, move |cx, sql| {
            Box::pin(async move {
                let result = prepared.run(cx, sql).await;
                result.map_err(|failure| mask(failure, &payloads))
            })
        }))
    }
}

/// Masks the message. The error that the failure was made from cannot be masked, so it is dropped.
fn mask(failure: Failure, payloads: &[Payload]) -> Failure {
    let mut values: Vec<String> = payloads.iter().flat_map(Payload::secret_values).collect();
    // One value may be part of another, so the longest are masked first.
    values.sort_by_key(|value| Reverse(value.len()));

    let mut message = failure.message.clone();
    for value in values.iter().filter(|value| !value.is_empty()) {
        message = mask_value(&message, value);
        // A message may also quote the value as `Debug` escapes it.
        let quoted = format!("{value:?}");
        message = mask_value(&message, &quoted[1..quoted.len() - 1]);
    }
    failure.reworded(message)
}

/// Masks `value` in `text`, except where a short value is only part of a longer word or number.
fn mask_value(text: &str, value: &str) -> String {
    let mut masked = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(value) {
        let end = start + value.len();
        let is_in_word = text[..start].ends_with(char::is_alphanumeric)
            || text[end..].starts_with(char::is_alphanumeric);
        if value.len() >= DISTINCTIVE_BYTES || !is_in_word {
            masked.push_str(&text[copied..start]);
            masked.push_str(MASK);
            copied = end;
        }
    }
    masked + &text[copied..]
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Json;

    use super::*;

    #[test]
    fn a_masked_failure_does_not_keep_the_error_that_quoted_the_secret() {
        let mut event = Payload::new("asked", Json(r#"{"pin":"1234"}"#.into()));
        event.mark_secret("pin");
        let failure = Failure::from(std::io::Error::other("1234 is wrong in row 51234"));

        let masked = mask(failure, &[event]);

        assert_eq!(masked.message, "••• is wrong in row 51234");
        assert_eq!((*masked).to_string(), masked.message);
    }
}
