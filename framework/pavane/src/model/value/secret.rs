//! Finds the secret fields inside values, and keeps their contents out of error messages.

use std::sync::LazyLock;

use pavane_protocol::{Json, JsonTree, MASK, Payload, is_same_field};
use serde::de::DeserializeOwned;
use serde_json::error::Category;
use serde_path_to_error::Segment;

use crate::handler::spec::Prepared;
use crate::{Call, Failure, Result};

/// The secret fields of one type. `#[derive(Event)]` registers them, so that they are known wherever the type is nested.
pub struct SecretFields {
    /// The name that the type gives to a serialiser.
    pub type_name: &'static str,
    /// The names of its secret fields.
    pub fields: &'static [&'static str],
}

inventory::collect!(SecretFields);

/// Sorted, so that marks come in the same order in every build.
static REGISTERED: LazyLock<Vec<&'static SecretFields>> = LazyLock::new(|| {
    let mut types: Vec<_> = inventory::iter::<SecretFields>.into_iter().collect();
    types.sort_by_key(|secrets| (secrets.type_name, secrets.fields));
    types
});

fn registered_field(name: &str) -> Option<&'static str> {
    REGISTERED
        .iter()
        .flat_map(|secrets| secrets.fields)
        .copied()
        .find(|field| is_same_field(field, name))
}

fn note(field: &'static str, found: &mut Vec<&'static str>) {
    if !found.contains(&field) {
        found.push(field);
    }
}

/// Adds the secret fields of the type of this name.
pub(super) fn note_type(type_name: &str, found: &mut Vec<&'static str>) {
    for secrets in REGISTERED
        .iter()
        .filter(|secrets| secrets.type_name == type_name)
    {
        secrets.fields.iter().for_each(|field| note(field, found));
    }
}

/// Adds a field whose type is not known, if a field of its name is secret in any type.
pub(super) fn note_field(name: &str, found: &mut Vec<&'static str>) {
    if let Some(field) = registered_field(name) {
        note(field, found);
    }
}

/// The fields of a body that are secret in any type. This is for JSON that no Rust value stands behind.
pub(crate) fn fields_in(body: &Json) -> Vec<&'static str> {
    let mut found = Vec::new();
    if !REGISTERED.is_empty()
        && let Ok(mut body) = JsonTree::parse(body)
    {
        body.visit_fields(|name, _| note_field(name, &mut found));
    }
    found
}

/// Says why `body` is no `T`, and where. If the body may hold a secret, the text quotes nothing of it.
///
/// `is_marked` says that the body is known to have secret fields.
pub(crate) fn explain<T: DeserializeOwned>(
    body: &Json,
    error: &serde_json::Error,
    is_marked: bool,
) -> String {
    // Such a message says only what was expected, and at which column.
    if error.classify() != Category::Data {
        return error.to_string();
    }
    // The error may come before a mistake of syntax, which hides the names of the fields.
    let is_unreadable = JsonTree::parse(body).is_err();
    let may_hold_secrets = is_marked || is_unreadable || !fields_in(body).is_empty();
    let text = body
        .0
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&body.0);
    let located =
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(text));
    let mut path = String::new();
    for segment in located
        .as_ref()
        .err()
        .into_iter()
        .flat_map(|error| error.path())
    {
        if !path.is_empty() && !matches!(segment, Segment::Seq { .. }) {
            path.push('.');
        }
        path.push_str(&segment.to_string());
        // What lies below a secret field may be a map, whose keys are secret too. The sender may have marked any field.
        if let Segment::Map { key } = segment
            && (is_marked || registered_field(key).is_some())
        {
            break;
        }
    }
    let problem = if may_hold_secrets {
        without_values(error)
    } else {
        error.to_string()
    };
    if path.is_empty() {
        problem
    } else {
        format!("in `{path}`, {problem}")
    }
}

/// Keeps the parts of serde's own messages that come from the type. A type's own message may quote anything.
fn without_values(error: &serde_json::Error) -> String {
    let message = error.to_string();
    if message.starts_with("missing field `") || message.starts_with("duplicate field `") {
        return message;
    }
    let kinds = [
        "invalid type",
        "invalid value",
        "invalid length",
        "unknown variant",
        "unknown field",
    ];
    match (
        kinds.iter().find(|kind| message.starts_with(**kind)),
        message.rsplit_once(", expected "),
    ) {
        (Some(kind), Some((_, expected))) => format!("{kind}, expected {expected}"),
        _ => format!(
            "a value is refused at line {} column {}, for a reason that is not shown since it may quote a secret",
            error.line(),
            error.column()
        ),
    }
}

/// Wraps a handler's method, so that no failure of it quotes a secret field of the events that it was given.
///
/// Such a value gets into a message as the key of an entity, or through an error of a database or another library.
pub fn masking_errors<F>(
    prepare: F,
) -> impl Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static
where
    F: Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static,
{
    move |call, payloads| {
        if !payloads.iter().any(Payload::has_secrets) {
            return prepare(call, payloads);
        }
        let mut prepared =
            prepare(call, payloads).map_err(|failure| mask_failure(failure, payloads))?;
        let payloads = payloads.to_vec();
        Ok(Prepared::new(
            std::mem::take(&mut prepared.keys),
            move |cx, sql| {
                Box::pin(async move {
                    prepared
                        .run(cx, sql)
                        .await
                        .map_err(|failure| mask_failure(failure, &payloads))
                })
            },
        ))
    }
}

fn mask_failure(mut failure: Failure, payloads: &[Payload]) -> Failure {
    let mut values: Vec<String> = payloads.iter().flat_map(Payload::secret_values).collect();
    // One value may be part of another.
    values.sort_by_key(|value| std::cmp::Reverse(value.len()));
    for value in values.iter().filter(|value| !value.is_empty()) {
        let debugged = format!("{value:?}");
        for spelling in [value, &debugged[1..debugged.len() - 1]] {
            failure.message = mask_words(&failure.message, spelling);
        }
    }
    failure
}

/// Masks `value` wherever it is not just part of a longer word or number, as a short one often is by chance.
fn mask_words(text: &str, value: &str) -> String {
    const SURELY_NO_CHANCE: usize = 6;
    let mut masked = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(value) {
        let end = start + value.len();
        let is_in_word = text[..start].ends_with(char::is_alphanumeric)
            || text[end..].starts_with(char::is_alphanumeric);
        if value.len() >= SURELY_NO_CHANCE || !is_in_word {
            masked.push_str(&text[copied..start]);
            masked.push_str(MASK);
            copied = end;
        }
    }
    masked + &text[copied..]
}
