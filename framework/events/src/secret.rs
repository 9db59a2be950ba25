//! Finds the secret fields inside values, and keeps their contents out of error messages.

use std::sync::LazyLock;

use pavane_protocol::{Json, JsonTree, is_same_field};
use serde::de::DeserializeOwned;
use serde_json::error::Category;
use serde_path_to_error::Segment;

/// The secret fields of one type. `#[derive(Event)]` registers them, so that they are known
/// wherever the type is nested.
pub struct SecretFields {
    /// The name that the type gives to a serialiser.
    pub type_name: &'static str,
    /// The names of its secret fields.
    pub fields: &'static [&'static str],
}

inventory::collect!(SecretFields);

/// Every type in the program that has secret fields. They are sorted, so that an event's marks come
/// in the same order in every build.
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

fn add_once(field: &'static str, found: &mut Vec<&'static str>) {
    if !found.contains(&field) {
        found.push(field);
    }
}

/// Adds the secret fields of the type of this name.
pub fn add_secrets_of_type(type_name: &str, found: &mut Vec<&'static str>) {
    for secrets in REGISTERED.iter() {
        if secrets.type_name == type_name {
            for field in secrets.fields {
                add_once(field, found);
            }
        }
    }
}

/// Adds a field whose type is not known, if a field of its name is secret in any type.
pub fn add_field_if_secret(name: &str, found: &mut Vec<&'static str>) {
    if let Some(field) = registered_field(name) {
        add_once(field, found);
    }
}

/// The fields of a body that are secret in any type. This is for JSON that has no Rust value.
pub(crate) fn secret_fields_in(body: &Json) -> Vec<&'static str> {
    let mut found = Vec::new();
    if !REGISTERED.is_empty()
        && let Ok(mut body) = JsonTree::parse(body)
    {
        body.visit_fields(|name, _| add_field_if_secret(name, &mut found));
    }
    found
}

/// Says why `body` is no `T`, and where. If the body may hold a secret, the text quotes none of it.
///
/// `has_secrets` says that the body is known to have secret fields.
pub fn explain_mismatch<T: DeserializeOwned>(
    body: &Json,
    error: &serde_json::Error,
    has_secrets: bool,
) -> String {
    // The message of a syntax error says only what was expected, and at which column.
    if error.classify() != Category::Data {
        return error.to_string();
    }

    // A syntax error may come later in the body, and then the names of its fields are not known.
    let is_malformed = JsonTree::parse(body).is_err();
    let may_hold_secrets = has_secrets || is_malformed || !secret_fields_in(body).is_empty();
    let problem = if may_hold_secrets {
        without_values(error)
    } else {
        error.to_string()
    };

    let path = path_of_mismatch::<T>(body, has_secrets);
    if path.is_empty() {
        problem
    } else {
        format!("in `{path}`, {problem}")
    }
}

/// The place at which `body` stops being a `T`, such as `lines[2].sku`.
fn path_of_mismatch<T: DeserializeOwned>(body: &Json, has_secrets: bool) -> String {
    let byte_order_mark = "\u{feff}".as_bytes();
    let text = body.0.strip_prefix(byte_order_mark).unwrap_or(&body.0);
    let mut reader = serde_json::Deserializer::from_slice(text);
    let Err(error) = serde_path_to_error::deserialize::<_, T>(&mut reader) else {
        return String::new();
    };

    let mut path = String::new();
    for segment in error.path() {
        if !path.is_empty() && !matches!(segment, Segment::Seq { .. }) {
            path.push('.');
        }
        path.push_str(&segment.to_string());
        // A secret field may hold a map, whose keys are secret too, so the path ends there. If the
        // sender marked fields as secret, any field may be one of them.
        if let Segment::Map { key } = segment
            && (has_secrets || registered_field(key).is_some())
        {
            break;
        }
    }
    path
}

/// Keeps the parts of serde's own messages that come from the type, and drops those that come from
/// the body. A message of the type's own `Deserialize` may quote anything, so none of it is kept.
fn without_values(error: &serde_json::Error) -> String {
    const QUOTING_KINDS: [&str; 5] = [
        "invalid type",
        "invalid value",
        "invalid length",
        "unknown variant",
        "unknown field",
    ];

    let message = error.to_string();
    if message.starts_with("missing field `") || message.starts_with("duplicate field `") {
        return message;
    }
    if let Some(kind) = QUOTING_KINDS.iter().find(|kind| message.starts_with(*kind))
        && let Some((_, expected)) = message.rsplit_once(", expected ")
    {
        return format!("{kind}, expected {expected}");
    }
    format!(
        "a value is refused at line {} column {}, for a reason that is not shown since it may \
         quote a secret",
        error.line(),
        error.column()
    )
}
