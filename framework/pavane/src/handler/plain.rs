//! The names of Pavane's own handlers, and the one that publishes plain messages to other teams'
//! streams.
//!
//! That one is an outside call like any other, so a stream that is missing holds up nothing else.

use std::sync::Arc;

use pavane_events::dynamic::EventDefinition;
use pavane_protocol::{Json, Name, Payload};
use serde::{Deserialize, Serialize};

use super::definition::{HandlerDefinition, Serves};
use super::glue::required;
use super::method::{Answer, Method, Mode, Prepared};
use super::registered::Handler;
use super::registry::Registry;
use crate::bus::{Bus, Message};
use crate::model::error::Error;
use crate::model::event::{Event, encode};

/// The handler of [`Context::publish`](super::context::Context::publish).
pub(crate) const PUBLISH: &str = "pavane:publish";

const MAX_SUBJECT_BYTES: usize = 1024;

pub(crate) fn is_built_in(handler: &str) -> bool {
    handler.starts_with("pavane:")
}

/// A message that waits in the store to be published.
#[derive(Serialize, Deserialize)]
pub(super) struct PlainMessage {
    pub subject: String,
    pub body: Json,
}

impl Event for PlainMessage {
    const NAME: &'static str = "a plain message";
}

/// The event that asks [`PUBLISH`] to publish this message.
pub(super) fn message(subject: &str, body: Json) -> Result<Payload, Error> {
    if !is_publishable(subject) {
        return Err(Error::Invalid(format!(
            "the subject {subject:?} must be words of printable ASCII joined by dots, with no \
             wildcard and no leading `$`"
        )));
    }
    let subject = subject.into();
    encode(&PlainMessage { subject, body })
}

fn is_publishable(subject: &str) -> bool {
    let is_word = |word: &str| {
        !matches!(word, "" | "*" | ">") && word.bytes().all(|byte| byte.is_ascii_graphic())
    };
    subject.len() <= MAX_SUBJECT_BYTES
        && !subject.starts_with('$')
        && subject.split('.').all(is_word)
}

/// Adds the [`PUBLISH`] handler.
pub(crate) fn register(registry: &mut Registry, bus: Arc<dyn Bus>) {
    let publish = Method::new(Mode::Outside, Vec::new(), move |call, payloads| {
        let PlainMessage { subject, body } = required(payloads)?;
        let message = Message::plain(subject, call.idempotency_key(), body.0);
        let bus = bus.clone();
        Ok(Prepared::new(Vec::new(), move |_cx, _sql| {
            Box::pin(async move {
                bus.publish(vec![message]).await?;
                Ok(Answer::Done)
            })
        }))
    });

    // Like a timer's, its work is made by the service itself, so it subscribes to nothing.
    let serves = Serves::Timer(EventDefinition::of::<PlainMessage>());
    let handler = Handler {
        name: PUBLISH.into(),
        step: Name::default(),
        view: None,
        spec: HandlerDefinition::new(serves, publish),
    };
    registry.handlers.insert(PUBLISH.into(), Arc::new(handler));
}
