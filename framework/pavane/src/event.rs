//! Events and entities: named, versioned JSON.

use bytes::{BufMut, Bytes};
use pavane_protocol::{Json, Payload};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::handler::outcome::{Failure, Result};
use crate::{Error, Never};

/// An entity is read and written whole in each turn that touches it, so a larger one should be split.
pub(crate) const MAX_ENTITY_BYTES: usize = 4 << 20;

/// Changes a body of the given version into one of the next version.
pub type Upcast = fn(u32, &mut Value) -> Result<()>;

/// Something that happened. Implement it with [`derive@crate::Event`].
#[diagnostic::on_unimplemented(note = "add `#[derive(Event)]` and `#[event(\"its.wire.name\")]` to `{Self}`")]
pub trait Event: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name on the wire.
    const NAME: &'static str;
    /// The version of the body's shape.
    const VERSION: u32 = 1;
    /// Brings older bodies up to date. Without it they are decoded as they are.
    const UPCAST: Option<Upcast> = None;
    #[doc(hidden)]
    const FIELDS: &'static str = "";
    /// For a verdict: the saga's kind, and the word of its signal.
    #[doc(hidden)]
    const SIGNAL: Option<(&'static str, &'static str)> = None;

    #[doc(hidden)]
    fn schema() -> Option<Value> {
        None
    }
}

/// State that a service keeps under a key. Implement it with [`derive@crate::Entity`].
#[diagnostic::on_unimplemented(note = "add `#[derive(Entity)]` and `#[entity(\"its_stored_name\")]` to `{Self}`")]
pub trait Entity: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name in the store.
    const NAME: &'static str;
    /// The version of the stored shape.
    const VERSION: u32 = 1;
    /// Brings older values up to date. Without it they are decoded as they are.
    const UPCAST: Option<Upcast> = None;
}

impl Event for Never {
    const NAME: &'static str = "never";
}

/// What the runtime needs to know of an event's type.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct EventInfo {
    pub name: &'static str,
    pub version: u32,
    pub fields: &'static str,
    pub signal: Option<(&'static str, &'static str)>,
    pub schema: fn() -> Option<Value>,
    pub check: fn(&Payload) -> Result<()>,
}

impl EventInfo {
    pub const fn of<E: Event>() -> Self {
        let check = |payload: &Payload| decode::<E>(payload).map(drop);
        Self { name: E::NAME, version: E::VERSION, fields: E::FIELDS, signal: E::SIGNAL, schema: E::schema, check }
    }

    /// An event whose body may be any JSON.
    pub fn untyped(name: &'static str) -> Self {
        let check =
            |event: &Payload| event.body.parse::<serde::de::IgnoredAny>().map(drop).map_err(unreadable(&event.name));
        Self { name, version: 1, fields: "", signal: None, schema: || None, check }
    }

    pub fn payload(&self, body: Json) -> Payload {
        Payload { name: self.name.into(), version: self.version, body, fields: self.fields.into() }
    }
}

fn unwritable(name: &str) -> impl Fn(serde_json::Error) -> Error {
    move |error| Error::Invalid(format!("`{name}` cannot be written as JSON: {error}"))
}

pub(crate) fn encode<E: Event>(event: &E) -> Result<Payload, Error> {
    Ok(EventInfo::of::<E>().payload(Json::of(event).map_err(unwritable(E::NAME))?))
}

/// Encodes with sorted keys, so that equal requests have equal bytes even if they hold hash maps.
pub(crate) fn encode_sorted<E: Event>(event: &E) -> Result<Payload, Error> {
    let mut value = serde_json::to_value(event).map_err(unwritable(E::NAME))?;
    value.sort_all_objects();
    Ok(EventInfo::of::<E>().payload(Json::of(&value).map_err(unwritable(E::NAME))?))
}

fn unreadable(name: &str) -> impl Fn(serde_json::Error) -> Failure {
    move |error| Failure::fatal(format!("`{name}` cannot be read: {error}"))
}

/// The body in the shape of version `known`.
fn upcast(name: &str, body: Json, stored: u32, known: u32, upcast: Option<Upcast>) -> Result<Json> {
    match upcast {
        _ if stored > known => {
            Err(Failure::newer(format!("`{name}` is of version {stored}, and this build knows {known}")))
        }
        Some(upcast) if stored < known => {
            let mut value = body.parse().map_err(unreadable(name))?;
            (stored..known).try_for_each(|version| upcast(version, &mut value))?;
            Json::of(&value).map_err(unreadable(name))
        }
        _ => Ok(body),
    }
}

pub(crate) fn decode<E: Event>(payload: &Payload) -> Result<E> {
    upcast(E::NAME, payload.body.clone(), payload.version, E::VERSION, E::UPCAST)?.parse().map_err(unreadable(E::NAME))
}

/// Fields of a stored entity that its type does not have, as JSON pointers and values. A newer build may have added
/// them, so they are written back.
#[derive(Debug, Default)]
pub(crate) struct UnknownFields {
    fields: Vec<(Vec<String>, Value)>,
    /// Some lie in a list, whose items the handler may have moved.
    in_list: bool,
}

pub(crate) fn decode_entity<T: Entity>(stored: &Bytes) -> Result<(T, UnknownFields)> {
    let version = stored.first_chunk().map_or(u32::MAX, |version| u32::from_le_bytes(*version));
    let body = upcast(T::NAME, Json(stored.slice(stored.len().min(4)..)), version, T::VERSION, T::UPCAST)?;
    let (mut unknown, mut paths) = (UnknownFields::default(), Vec::new());
    let note = |path: serde_ignored::Path<'_>| match keys_to(&path) {
        Some(keys) => paths.push(keys),
        None => unknown.in_list = true,
    };
    let entity = serde_ignored::deserialize(&mut serde_json::Deserializer::from_slice(&body.0), note);
    let entity = entity.map_err(unreadable(T::NAME))?;
    if version < T::VERSION {
        // Fields that a later version lacks were dropped on purpose.
        return Ok((entity, UnknownFields::default()));
    } else if !paths.is_empty() {
        let whole: Value = body.parse().map_err(unreadable(T::NAME))?;
        for path in paths {
            match path.iter().try_fold(&whole, |value, key| value.get(key)) {
                Some(value) => unknown.fields.push((path, value.clone())),
                None => unknown.in_list = true,
            }
        }
    }
    Ok((entity, unknown))
}

fn keys_to(path: &serde_ignored::Path<'_>) -> Option<Vec<String>> {
    use serde_ignored::Path;
    match path {
        Path::Root => Some(Vec::new()),
        Path::Map { parent, key } => keys_to(parent).map(|keys| [keys, vec![key.clone()]].concat()),
        Path::Some { parent } | Path::NewtypeStruct { parent } => keys_to(parent),
        Path::Seq { .. } | Path::NewtypeVariant { .. } => None,
    }
}

pub(crate) fn encode_entity<T: Entity>(entity: &T, unknown: &UnknownFields) -> Result<Bytes> {
    let mut stored = Vec::with_capacity(128);
    stored.put_u32_le(T::VERSION);
    if unknown.in_list {
        let advice = "raise its `version` if they were removed on purpose";
        return Err(Failure::newer(format!("`{}` has fields that this build would drop: {advice}", T::NAME)));
    } else if unknown.fields.is_empty() {
        serde_json::to_writer(&mut stored, entity).map_err(unwritable(T::NAME))?;
    } else {
        let mut whole = serde_json::to_value(entity).map_err(unwritable(T::NAME))?;
        for (path, value) in &unknown.fields {
            if let Some((last, above)) = path.split_last()
                && let Some(Value::Object(parent)) = above.iter().try_fold(&mut whole, |value, key| value.get_mut(key))
            {
                parent.entry(last).or_insert_with(|| value.clone());
            }
        }
        serde_json::to_writer(&mut stored, &whole).map_err(unwritable(T::NAME))?;
    }
    match stored.len() {
        bytes if bytes > MAX_ENTITY_BYTES => {
            Err(Error::TooLarge { name: T::NAME.into(), bytes, limit: MAX_ENTITY_BYTES }.into())
        }
        _ => Ok(stored.into()),
    }
}
