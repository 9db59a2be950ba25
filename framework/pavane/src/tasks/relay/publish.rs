//! Publishes the events of journalled rows.
//!
//! They go out as one batch. If that fails, each is sent with an answer of its own, which tells the stored ones from the
//! rest. From then on only the rest are tried again, and one that the server will never take is parked.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::join_all;
use pavane_protocol::{Envelope, Topic};
use tokio::sync::Mutex;

use crate::ErrorKind;
use crate::bus::{Message, SendError, Stream};
use crate::record::key::Key;
use crate::shared::Shared;
use crate::turn::input::{Act, Held, Input};
use crate::{Error, handler::plain};

/// How many events wait for their own answers at a time.
const AT_ONCE: usize = 64;

/// Waits until each event is stored or parked, and returns a sequence that none of them lies above. For `salt`, see
/// [`Message::salted`].
pub(crate) async fn publish(
    shared: &Shared,
    events: &[&Arc<Envelope>],
    salt: Option<u64>,
) -> Result<u64, Error> {
    if events.is_empty() {
        return Ok(1);
    }
    shared.metrics.sent(events.len());
    let messages = events
        .iter()
        .map(|event| message(shared, event, salt))
        .collect();
    if let Ok(last) = shared.bus.publish(messages).await {
        return Ok(last);
    }
    let unsent = Mutex::new(Unsent {
        events: events.iter().map(|&event| event.clone()).collect(),
        salt,
        last: 1,
    });
    Box::pin(
        shared
            .lifecycle
            .supervisor(super::PUBLISHER)
            .supervise(|| async { unsent.lock().await.send(shared).await }),
    )
    .await;
    let unsent = unsent.into_inner();
    if unsent.events.is_empty() {
        Ok(unsent.last)
    } else {
        Err(Error::Stopped)
    }
}

fn message(shared: &Shared, event: &Envelope, salt: Option<u64>) -> Message {
    Message::of(&shared.service.config.namespace, event).salted(salt)
}

struct Unsent {
    events: VecDeque<Arc<Envelope>>,
    salt: Option<u64>,
    /// The highest sequence of those that have been stored.
    last: u64,
}

impl Unsent {
    async fn send(&mut self, shared: &Shared) -> Result<(), Error> {
        while !self.events.is_empty() {
            let events = Vec::from_iter(self.events.drain(..self.events.len().min(AT_ONCE)));
            let sending = events
                .iter()
                .map(|event| shared.bus.publish(vec![message(shared, event, self.salt)]));
            let answers = join_all(sending).await;

            let mut failed = Vec::new();
            let mut failure = None;
            for (event, answer) in events.into_iter().zip(answers) {
                match answer {
                    Ok(sequence) => self.last = self.last.max(sequence),
                    Err(refusal) => {
                        if let Err(error) = park_if_hopeless(shared, &event, refusal).await {
                            failed.push(event);
                            failure.get_or_insert(error);
                        }
                    }
                }
            }
            for event in failed.into_iter().rev() {
                self.events.push_front(event);
            }
            if let Some(failure) = failure {
                // The stream may be what is missing.
                return match shared.bus.prepare(&Stream::Events).await {
                    Err(unsuitable @ Error::Config(_)) => Err(unsuitable),
                    _ => Err(failure),
                };
            }
        }
        Ok(())
    }
}

/// Fails if the event has to be sent again.
async fn park_if_hopeless(
    shared: &Shared,
    event: &Envelope,
    refusal: SendError,
) -> Result<(), Error> {
    let error = format!("`{}` cannot be published: {refusal}", event.payload.name);
    if !matches!(refusal, SendError::TooLarge(_) | SendError::Denied(_)) {
        return Err(Error::new(ErrorKind::BrokerUnavailable, error));
    }
    // Parking publishes a notice, so parking that notice would never end. Nor can a store that is catching up park.
    if event.topic() == Topic::Notice("parked") || shared.database.verification.epoch().is_none() {
        return Err(Error::new(ErrorKind::UnsuitableServer, error));
    }
    let held = Act::Hold(Held::Unsendable(Box::new(event.clone())), error);
    shared
        .turns
        .submit(Input::Task(Key::inbox(event.id, plain::HELD), held))
        .await
        .map(drop)
}
