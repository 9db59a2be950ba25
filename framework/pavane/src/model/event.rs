//! Events and entities: named, versioned JSON.

use pavane_protocol::{Json, Payload};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::handler::outcome::{Failure, Result};
use crate::model::value::{self, secret};
use crate::{Error, Never};

/// Changes a body of the given version into one of the next version.
pub type Upcast = fn(u32, &mut Value) -> Result<()>;

/// Something that happened. Implement it with [`derive@crate::Event`].
#[diagnostic::on_unimplemented(
    note = "add `#[derive(Event)]` and `#[event(\"its.wire.name\")]` to `{Self}`"
)]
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
#[diagnostic::on_unimplemented(
    note = "add `#[derive(Entity)]` and `#[entity(\"its_stored_name\")]` to `{Self}`"
)]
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
        Self {
            name: E::NAME,
            version: E::VERSION,
            fields: E::FIELDS,
            signal: E::SIGNAL,
            schema: E::schema,
            check,
        }
    }

    /// An event whose body may be any JSON.
    pub fn untyped(name: &'static str) -> Self {
        let check = |event: &Payload| match event.body.parse::<&RawValue>() {
            Ok(_) => Ok(()),
            Err(error) => Err(unreadable::<Json>(
                &event.name,
                &event.body,
                &error,
                event.has_secrets(),
            )),
        };
        Self {
            name,
            version: 1,
            fields: "",
            signal: None,
            schema: || None,
            check,
        }
    }

    /// This event with a body that came as JSON.
    pub fn payload(&self, body: Json) -> Payload {
        let secrets = secret::fields_in(&body);
        self.payload_with_secrets(body, &secrets)
    }

    fn payload_with_secrets(&self, body: Json, secrets: &[&str]) -> Payload {
        let mut payload = Payload {
            name: self.name.into(),
            version: self.version,
            body,
            fields: self.fields.into(),
        };
        secrets.iter().for_each(|field| payload.mark_secret(field));
        payload
    }
}

pub(crate) fn encode<E: Event>(event: &E) -> Result<Payload, Error> {
    let (body, secrets) = value::write(E::NAME, event)?;
    Ok(EventInfo::of::<E>().payload_with_secrets(body, &secrets))
}

pub(crate) fn decode<E: Event>(payload: &Payload) -> Result<E> {
    let body = upcast(
        E::NAME,
        payload.body.clone(),
        payload.version,
        E::VERSION,
        E::UPCAST,
    )?;
    body.parse().map_err(|error| {
        unreadable::<E>(
            E::NAME,
            &body,
            &error,
            payload.has_secrets() || E::FIELDS.contains('!'),
        )
    })
}

/// The failure for a body that is no `T`. `is_marked` says that the body is known to have secret fields.
pub(crate) fn unreadable<T: DeserializeOwned>(
    name: &str,
    body: &Json,
    error: &serde_json::Error,
    is_marked: bool,
) -> Failure {
    Failure::fatal(format!(
        "`{name}` cannot be read: {}",
        secret::explain::<T>(body, error, is_marked)
    ))
}

/// The body in the shape of version `known`.
pub(crate) fn upcast(
    name: &str,
    body: Json,
    stored: u32,
    known: u32,
    upcast: Option<Upcast>,
) -> Result<Json> {
    match upcast {
        _ if stored > known => Err(Failure::newer(format!(
            "`{name}` is of version {stored}, and this build knows {known}"
        ))),
        Some(upcast) if stored < known => {
            let mut value = body
                .parse()
                .map_err(|error| unreadable::<Value>(name, &body, &error, false))?;
            (stored..known).try_for_each(|version| upcast(version, &mut value))?;
            Ok(Json::of(&value)?)
        }
        _ => Ok(body),
    }
}
