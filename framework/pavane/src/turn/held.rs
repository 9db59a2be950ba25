//! Parks what no handler could be given, and lets it go again.

use std::sync::Arc;

use pavane_protocol::{Envelope, Json, Payload, Phase, Topic};

use super::Turn;
use super::input::{Act, Arrival, Held, Manner};
use crate::bus::Message;
use crate::handler::call::Origin;
use crate::handler::plain;
use crate::record::key::Key;
use crate::record::{self, Work};
use crate::store::StoreResult;

impl Turn<'_> {
    pub(super) fn hold(&mut self, key: &Key, held: &Held, error: String) {
        if self.records.exists(key) {
            return;
        }
        // An order that was parked could be carried out long after its operator has given up on it.
        if let Ok(event) = held.event()
            && event.topic() == Topic::OperatorCommand(&self.shared.service.name)
        {
            // The order's own mark also keeps a build that can read it from carrying it out after this refusal.
            let mark = Key::inbox(event.id, plain::ORDER);
            if *key == mark {
                return self.refuse_unreadable(key, &event, &error);
            }
            return self.task(mark, Act::Hold(held.clone(), error));
        }
        let origin = match held {
            Held::Unhandled(event) | Held::Unsendable(event) => Origin::of(event),
            Held::Unreadable { .. } => Origin::default(),
        };
        let payloads = vec![Payload::new(plain::HELD, Json(record::encode(held)))];
        let mut work = Work {
            handler: plain::HELD.into(),
            origin,
            payloads,
            forgettable: true,
            latest: self.now(),
            ..Work::default()
        };
        self.park(key, &mut work, Phase::Forward, None, error);
        self.save(key, &work);
    }

    /// Drops what was held, after handling or publishing it if `retry`.
    pub(super) fn release(
        &mut self,
        key: &Key,
        mut work: Work,
        retry: bool,
    ) -> StoreResult<Result<(), String>> {
        let held: Option<Held> = work
            .payloads
            .first()
            .map(|held| record::decode(key, &held.body.0))
            .transpose()?;
        let event = match held.filter(|_| retry) {
            None => None,
            Some(Held::Unhandled(event)) => Some(*event),
            Some(Held::Unsendable(event)) => match self.check_size(&event) {
                Ok(()) => {
                    self.events.push(event.into());
                    None
                }
                Err(error) => return Ok(Err(error.to_string())),
            },
            // It only tells of events that are lost.
            Some(Held::Unreadable { subject, .. }) if subject.is_empty() => {
                return Ok(Err(
                    "there is no event to try again: discard it once the loss is dealt with".into(),
                ));
            }
            Some(unreadable @ Held::Unreadable { .. }) => {
                match unreadable.event().and_then(|event| {
                    event
                        .signal()
                        .map(|_| event)
                        .map_err(|error| error.to_string())
                }) {
                    Ok(event) => Some(event),
                    Err(error) => return Ok(Err(format!("it still cannot be read: {error}"))),
                }
            }
        };
        if let Some(event) = event {
            self.route(&Arrival {
                event: Arc::new(event),
                manner: Manner::Trusted,
                only: None,
            });
        }
        self.drop_job(key, &mut work);
        // A mark would keep it from being parked again if it fails again.
        if retry {
            self.records.delete(key)
        } else {
            self.mark(key, work.latest)
        }
        Ok(Ok(()))
    }
}

impl Held {
    /// The event, if at least its headers can be read.
    fn event(&self) -> Result<Envelope, String> {
        match self {
            Self::Unhandled(event) | Self::Unsendable(event) => Ok(Envelope::clone(event)),
            Self::Unreadable {
                subject,
                headers,
                body,
                time,
            } => {
                let headers = headers
                    .iter()
                    .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
                Message {
                    subject: subject.as_str().into(),
                    headers: headers.collect(),
                    body: body.clone(),
                }
                .event(*time)
            }
        }
    }
}
