//! The built-in handler that publishes plain messages to other teams' streams.
//!
//! It is an outside call like any other, so a stream that is missing holds up nothing else.

use std::sync::Arc;

use pavane_protocol::{Json, Payload};
use serde::{Deserialize, Serialize};

use crate::bus::{Bus, Message};
use crate::handler::glue::required;
use crate::handler::registry::{Handler, Registry};
use crate::handler::spec::{Answer, Method, Mode, Prepared, Serves, Spec};
use crate::model::event::{EventInfo, encode};
use crate::{Error, Event};

pub(crate) const PUBLISH: &str = "pavane:publish";
/// Stands for the handler of what was parked before any could be chosen.
pub(crate) const HELD: &str = "pavane:held";
/// Stands for the handler of operators' orders.
pub(crate) const ORDER: &str = "pavane:order";
/// Stands for the handler of a result that no step used.
pub(crate) const UNUSED: &str = "pavane:unused";
const MAX_SUBJECT_BYTES: usize = 1024;

pub(crate) fn is_built_in(handler: &str) -> bool {
    handler.starts_with("pavane:")
}

#[derive(Serialize, Deserialize)]
struct Plain {
    subject: String,
    body: Json,
}

impl Event for Plain {
    const NAME: &'static str = "a plain message";
}

pub(crate) fn message(subject: &str, body: Json) -> Result<Payload, Error> {
    let is_word = |word: &str| {
        !matches!(word, "" | "*" | ">") && word.bytes().all(|byte| byte.is_ascii_graphic())
    };
    if subject.len() > MAX_SUBJECT_BYTES
        || subject.starts_with('$')
        || !subject.split('.').all(is_word)
    {
        let rule = "words of printable ASCII joined by dots, with no wildcard and no leading `$`";
        return Err(Error::Invalid(format!(
            "the subject {subject:?} must be {rule}"
        )));
    }
    encode(&Plain {
        subject: subject.into(),
        body,
    })
}

pub(crate) fn register(registry: &mut Registry, bus: Arc<dyn Bus>) {
    let publish = Method::new(Mode::Outside, Vec::new(), move |call, payloads| {
        let (Plain { subject, body }, bus) = (required(payloads)?, bus.clone());
        let message = Message::plain(subject, call.idempotency_key(), body.0);
        Ok(Prepared::new(Vec::new(), move |_, _| {
            Box::pin(async move {
                bus.publish(vec![message]).await?;
                Ok(Answer::Done)
            })
        }))
    });
    // Like a timer's, its work is made by the service itself, so it subscribes to nothing.
    let spec = Spec::new(Serves::Timer(EventInfo::of::<Plain>()), None, publish);
    registry.handlers.insert(
        PUBLISH.into(),
        Arc::new(Handler {
            name: PUBLISH.into(),
            step: Default::default(),
            view: None,
            spec,
        }),
    );
}
