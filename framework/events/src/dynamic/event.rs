//! An event's type as a value.

use pavane_protocol::{Json, Name, Payload, Topic};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::decode::{DecodeError, decode, unreadable};
use crate::event::Event;
use crate::secret::secret_fields_in;

/// The name and version of a kind of event, and the means to check its body.
#[derive(Clone, Debug)]
pub struct EventDefinition {
    /// The name on the wire.
    pub name: Name,
    /// The version of the body's shape, from 1.
    pub version: u32,
    /// The searchable and secret fields, written as in [`Payload::fields`].
    marked_fields: Name,
    /// If it stands for a saga's verdict: the saga's kind, and the name of the signal.
    signal: Option<(Name, Name)>,
    body: Body,
}

/// What the body of an event may be.
#[derive(Clone, Copy, Debug)]
enum Body {
    AnyJson,
    Typed {
        check: fn(&Payload) -> Result<(), DecodeError>,
        schema: fn() -> Option<Value>,
    },
}

impl EventDefinition {
    /// The definition of an event that has a Rust type.
    pub fn of<E: Event>() -> Self {
        Self {
            name: E::NAME.into(),
            version: E::VERSION,
            marked_fields: E::FIELDS.into(),
            signal: E::SIGNAL.map(|(kind, signal)| (kind.into(), signal.into())),
            body: Body::Typed {
                check: |payload| {
                    decode::<E>(payload)?;
                    Ok(())
                },
                schema: E::schema,
            },
        }
    }

    /// An event of version 1 whose body may be any JSON.
    ///
    /// The name is made of words of letters, digits, `_` and `-`, joined by dots.
    /// [`SagaDefinition::new`](super::SagaDefinition::new) refuses any other.
    pub fn untyped(name: &str) -> Self {
        Self {
            name: name.into(),
            version: 1,
            marked_fields: Name::default(),
            signal: None,
            body: Body::AnyJson,
        }
    }

    pub(super) fn is_untyped(&self) -> bool {
        matches!(self.body, Body::AnyJson)
    }

    /// Under which name the event travels. A saga's verdict does not travel under its own.
    pub fn topic(&self) -> Topic<'_> {
        match &self.signal {
            Some((kind, signal)) => Topic::Saga { kind, signal },
            None => Topic::User(&self.name),
        }
    }

    /// The JSON Schema of the body, if its type derives `schemars::JsonSchema`.
    pub fn schema(&self) -> Option<Value> {
        match self.body {
            Body::AnyJson => None,
            Body::Typed { schema, .. } => schema(),
        }
    }

    /// Fails if the body is not JSON, or does not fit the event's Rust type.
    pub fn check(&self, event: &Payload) -> Result<(), DecodeError> {
        if let Body::Typed { check, .. } = self.body {
            return check(event);
        }
        if let Err(error) = event.body.parse::<&RawValue>() {
            let has_secrets = event.has_secrets();
            return Err(unreadable::<Json>(
                &event.name,
                &event.body,
                &error,
                has_secrets,
            ));
        }
        Ok(())
    }

    /// An event of this kind with the given body, which is not checked.
    ///
    /// A field is marked secret if a field of its name is secret in any event of the program.
    pub fn payload(&self, body: Json) -> Payload {
        let secrets = secret_fields_in(&body);
        let mut payload = Payload {
            name: self.name.clone(),
            version: self.version,
            body,
            fields: self.marked_fields.clone(),
        };
        for field in secrets {
            payload.mark_secret(field);
        }
        payload
    }
}
