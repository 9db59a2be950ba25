//! Reads the work that is parked, for callers and for tools.

use pavane_protocol::EventId;

use super::database::Database;
use crate::record::key::{Key, Tag};
use crate::record::{self, Job, JobState, Work, WorkKey};
use crate::store::StoreResult;

/// How many records are read in one statement.
const READ_AT_ONCE: usize = 256;

/// Parked work, as the store holds it.
pub(crate) struct ParkedRecord {
    /// The event that announced it.
    pub id: EventId,
    pub key: WorkKey,
    pub work: Work,
    pub job: Job,
}

pub(crate) struct ParkedPage {
    /// The oldest comes first.
    pub records: Vec<ParkedRecord>,
    /// Where to go on, if there may be more.
    pub next: Option<EventId>,
}

/// Up to `limit` pieces of work that were parked after the event `after`.
pub(crate) async fn read_page(
    database: &Database,
    after: Option<EventId>,
    limit: usize,
) -> StoreResult<ParkedPage> {
    let all = Key::all(Tag::Parked);
    let from = match after {
        Some(id) => Work::parked_key(id).successor(),
        None => all.clone(),
    };
    let mut session = database.read_session().await?;
    let listings = session.scan(&from, &all.prefix_end(), limit).await?;
    let next = match listings.last() {
        Some(last) if listings.len() == limit => last.key.uuid().map(EventId),
        _ => None,
    };

    let mut keys: Vec<Key> = Vec::new();
    for listing in &listings {
        keys.push(record::decode(&listing.key, &listing.value)?);
    }
    let mut records = Vec::new();
    for keys in keys.chunks(READ_AT_ONCE) {
        for found in session.get(keys).await? {
            // Work that has been released since the scan may be only an inbox record by now.
            if found.value.is_empty() {
                continue;
            }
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
                let key = WorkKey::assume(found.key);
                records.push(ParkedRecord { id, key, work, job });
            }
        }
    }
    records.sort_by_key(|record| record.id);
    Ok(ParkedPage { records, next })
}
