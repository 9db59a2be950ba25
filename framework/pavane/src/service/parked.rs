//! The work that waits for a person.

use pavane_protocol::{EventId, Payload, Phase, parked_job};

use super::Service;
use crate::model::inquiry::PAGE_SIZE;
use crate::record::key::{Key, Tag};
use crate::record::{self, Job, JobState, Work};
use crate::shared::Shared;
use crate::store::StoreResult;
use crate::turn::input::Held;
use crate::{Error, handler::plain};

/// Work that waits for a person.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parked {
    /// The event that announced it.
    pub id: EventId,
    /// Names it in an operator's order. The order is refused if the work has been released or parked again since.
    pub job: String,
    /// Its handler.
    pub handler: String,
    /// Which of the handler's methods failed.
    pub phase: Phase,
    /// The id of its saga.
    pub saga: Option<String>,
    /// The last error.
    pub error: String,
    /// The events that it was given. A message that could not be read is here with its subject and bytes.
    pub events: Vec<Payload>,
}

impl Service {
    /// The oldest parked work, up to `limit` items.
    pub async fn parked(&self, limit: usize) -> Result<Vec<Parked>, Error> {
        let mut parked = Vec::new();
        for ParkedRecord { id, key, work, job } in records(&self.shared, None, limit).await?.0 {
            let mut events = work.payloads;
            for payload in events.iter_mut().filter(|_| work.handler == plain::HELD) {
                *payload = match record::decode(&key, &payload.body.0)? {
                    Held::Unreadable { subject, body, .. } => {
                        Payload::new(subject, pavane_protocol::Json(body))
                    }
                    Held::Unhandled(event) | Held::Unsendable(event) => event.payload,
                };
            }
            parked.push(Parked {
                id,
                job: parked_job(&hex::encode(&key.0), job.phase, id),
                handler: work.handler.into(),
                phase: job.phase,
                saga: work.origin.saga.map(|saga| saga.id.into()),
                error: job.error,
                events,
            });
        }
        Ok(parked)
    }
}

/// Parked work, as the store holds it.
pub(crate) struct ParkedRecord {
    /// The event that announced it.
    pub id: EventId,
    pub key: Key,
    pub work: Work,
    pub job: Job,
}

/// The work that was parked next after `after`, and where to go on if there may be more than `limit`.
pub(crate) async fn records(
    shared: &Shared,
    after: Option<EventId>,
    limit: usize,
) -> StoreResult<(Vec<ParkedRecord>, Option<EventId>)> {
    let all = Key::all(Tag::Parked);
    let from = after.map_or(all.clone(), |id| {
        Key::new(Tag::Parked, &[id.0.as_bytes()]).successor()
    });
    let mut session = shared.database.read_session().await?;
    let listed = session.scan(&from, &all.prefix_end(), limit).await?;
    let next = listed
        .last()
        .filter(|_| listed.len() == limit)
        .and_then(|last| last.key.uuid())
        .map(EventId);

    let keys = listed
        .iter()
        .map(|each| record::decode(&each.key, &each.value))
        .collect::<StoreResult<Vec<Key>>>()?;
    let mut parked = Vec::new();
    for keys in keys.chunks(PAGE_SIZE) {
        for found in session
            .get(keys)
            .await?
            .into_iter()
            .filter(|found| !found.value.is_empty())
        {
            let mut work: Work = record::decode(&found.key, &found.value)?;
            // Work that has been parked again since the scan belongs to a later page.
            if let Some(
                job @ Job {
                    state: JobState::Parked(id),
                    ..
                },
            ) = work.job.take()
                && next.is_none_or(|next| id <= next)
            {
                parked.push(ParkedRecord {
                    id,
                    key: found.key,
                    work,
                    job,
                });
            }
        }
    }
    parked.sort_by_key(|each| each.id);
    Ok((parked, next))
}
