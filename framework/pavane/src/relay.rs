//! Takes committed rows from the log to the journal, and then their events to the stream.

use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{Envelope, Version};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::bus::{Message, Refusal, Stream};
use crate::journal::{self, Identity, Journal};
use crate::key::{Key, Tag};
use crate::lease::{self, Beat, Roster};
use crate::peers::Note;
use crate::record::{self, Row, SagaRecord};
use crate::shared::Shared;
use crate::store::{Changes, LogRow, Mark, READ_BYTES, StoreError};
use crate::turn::input::{Act, Held, Input};
use crate::turn::records::Records;
use crate::watch::Decided;
use crate::{Error, plain};

const BATCH: usize = 512;
/// Finds a commit whose wake-up was lost, and a loss in an idle journal.
const POLL: Duration = Duration::from_secs(1);
/// Rows that were published this soon before a crash are published again, and dropped as duplicates.
const MARK_DELAY: Duration = Duration::from_millis(40);
const VERDICTS_PER_NOTE: usize = 256;

/// What the relay has done and the store does not know yet.
#[derive(Default)]
pub(crate) struct Marks {
    pending: Mutex<Pending>,
    added: Notify,
    /// Held from a publish until its marks are pending.
    publishing: tokio::sync::Mutex<()>,
    saving: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct Pending {
    marks: Vec<Mark>,
    /// The journal's position, and the store's epoch for which it holds.
    identity: Option<(Identity, Option<i64>)>,
}

impl Shared {
    /// Stores the marks of all that has been published so far.
    pub async fn save_all_marks(&self) -> Result<(), Error> {
        drop(self.marks.publishing.lock().await);
        self.save_marks().await
    }

    /// Stores the journal's position, before anything more is appended.
    pub async fn save_position(&self, journal: &Journal) -> Result<(), Error> {
        self.marks.pending.lock().identity = Some((journal.identity.clone(), journal.epoch));
        self.save_marks().await
    }

    async fn save_marks(&self) -> Result<(), Error> {
        let _saving = self.marks.saving.lock().await;
        let Pending { marks, identity: Some((identity, epoch)) } = self.marks.pending.lock().clone() else {
            return Ok(());
        };
        let mut session = self.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(vec![Identity::key(), Roster::key()]).await?;
        // A later leader may have audited a loss since these were acknowledged, and not seen them.
        if records.get::<Roster>(&Roster::key())?.is_none_or(|roster| roster.leader.as_ref() != Some(&self.replica)) {
            return Err(StoreError::Unavailable("the lease has moved".into()).into());
        }
        // A newer position, written into a store that has gone back, would hide that it has.
        if records.epoch != epoch {
            return Err(StoreError::Unavailable("the database has restarted".into()).into());
        }
        if records.get::<Identity>(&Identity::key())?.is_none_or(|saved| saved.count <= identity.count) {
            records.put(&Identity::key(), &identity, None);
        }
        records.commit(None, Changes { marks: marks.clone(), ..Changes::default() }).await?;
        self.marks.pending.lock().marks.retain(|mark| !marks.contains(mark));
        Ok(())
    }
}

pub(crate) async fn run(shared: &Shared) {
    // What is left from an earlier term is stale for the same reason.
    *shared.marks.pending.lock() = Pending::default();
    let relay = || async {
        shared.bus.prepare(&Stream::Events).await?;
        if shared.passive {
            let epoch = shared.edit(&Key::local("passive"), |(): &mut (), _, epoch| epoch).await?;
            lease::beat(shared, Beat::Verify(epoch)).await?;
            shared.until_verified(false).await;
        } else {
            // Marks that cannot be saved are dropped, and their rows published again.
            let _ = shared.save_marks().await;
            *shared.marks.pending.lock() = Pending::default();
            let journal = journal::open(shared).await?;
            lease::beat(shared, Beat::Verify(journal.epoch)).await?;
            tokio::select! { biased;
                () = shared.until_verified(false) => {}
                Err(error) = keep_marks(shared) => return Err(error),
                Err(error) = pump(shared, journal) => return Err(error),
            }
        }
        Err(Error::Store("it has to be compared with the stream again".into()))
    };
    shared.supervise("relay", relay).await;
}

async fn keep_marks(shared: &Shared) -> Result<(), Error> {
    loop {
        shared.marks.added.notified().await;
        sleep(MARK_DELAY).await;
        shared.save_marks().await?;
    }
}

async fn pump(shared: &Shared, mut journal: Journal) -> Result<(), Error> {
    let (mut session, mut checked) = (None, Instant::now());
    loop {
        let skip = Vec::from_iter(shared.marks.pending.lock().marks.iter().map(|&(id, _)| id));
        let connection = match &mut session {
            Some(session) => session,
            none => none.insert(shared.store.session().await?),
        };
        // Selecting what is unsent, and not what lies above a cursor, finds a row that commits late.
        let rows = connection.unsent(&skip, BATCH).await?;
        let is_full = rows.len() == BATCH || rows.iter().map(|row| row.body.len()).sum::<usize>() >= READ_BYTES;
        let lowest = rows.first().map(|row| row.id);
        if !rows.is_empty() {
            relay(shared, &mut journal, rows).await?;
        }
        if checked.elapsed() >= POLL {
            journal.check(shared).await?;
            checked = Instant::now();
        }
        let is_snapshotting = journal.continue_snapshot(shared, &mut **connection, lowest).await?;
        if !is_full && !is_snapshotting && timeout(POLL, shared.wake.relay.notified()).await.is_err() {
            session = None;
        }
    }
}

async fn relay(shared: &Shared, journal: &mut Journal, log: Vec<LogRow>) -> Result<(), Error> {
    let rows = log.iter().map(|row| Ok((row.id, record::unpack::<Row>(row.id, &row.body)?)));
    let rows: Vec<(Version, Row)> = rows.collect::<Result<_, StoreError>>()?;
    journal.add_rows(shared, log, rows.iter().any(|(_, row)| !row.redo.is_empty())).await?;
    announce(shared, &rows).await;

    let _publishing = shared.marks.publishing.lock().await;
    let marks = publish(shared, rows.into_iter().map(|(id, row)| (id, row.events)).collect(), None).await?;
    journal.note_sent(&marks);
    let mut pending = shared.marks.pending.lock();
    pending.marks.extend(marks);
    pending.identity = Some((journal.identity.clone(), journal.epoch));
    shared.marks.added.notify_one();
    Ok(())
}

/// Tells those who wait, here and on the other replicas, what is now in the journal.
async fn announce(shared: &Shared, rows: &[(Version, Row)]) {
    let has_peers = shared.standing.lock().has_peers;
    let sagas = rows.iter().flat_map(|(_, row)| &row.writes);
    let sagas = sagas.filter(|write| write.key.is(Tag::Owner) && (has_peers || shared.watchers.is_watched(&write.key)));
    let sagas = sagas.filter_map(|write| {
        let record: SagaRecord = record::decode(&write.key, &write.value).ok()?;
        Some((write.key.clone(), Decided::of(&record)?))
    });
    let (ids, sagas) = (Vec::from_iter(rows.iter().map(|&(id, _)| id)), Vec::from_iter(sagas));
    if has_peers {
        let mut parts = sagas.chunks(VERDICTS_PER_NOTE);
        shared.bus.tell(record::encode(&Note::Journalled(ids.clone(), parts.next().unwrap_or_default().into()))).await;
        for part in parts {
            shared.bus.tell(record::encode(&Note::Journalled(Vec::new(), part.into()))).await;
        }
    }
    shared.watchers.announce(&ids, sagas);
}

/// Publishes rows' events in order. One that the server will never take is parked, so that the rest flow on.
pub(crate) async fn publish(
    shared: &Shared,
    rows: Vec<(Version, Vec<Envelope>)>,
    salt: Option<u64>,
) -> Result<Vec<Mark>, Error> {
    let events = rows.iter().flat_map(|(_, events)| events);
    let messages = Vec::from_iter(events.map(|event| Message::of(&shared.config.namespace, event).salted(salt)));
    shared.metrics.sent(messages.len());
    let mut results = shared.bus.publish(messages).await.into_iter();
    let mut marks = Vec::with_capacity(rows.len());
    for (id, events) in rows {
        let mut last = 1;
        for (event, result) in events.into_iter().zip(results.by_ref()) {
            match result {
                Ok(sequence) => last = last.max(sequence),
                Err(Refusal::Other(error)) => return Err(Error::Broker(error)),
                Err(Refusal::TooLarge(error)) => {
                    let error = format!("the server refused `{}`: {error}", event.payload.name);
                    let key = Key::inbox(event.id, plain::HELD);
                    shared.submit(Input::Task(key, Act::Hold(Held::Unsendable(Box::new(event)), error))).await?;
                }
            }
        }
        marks.push((id, last));
    }
    Ok(marks)
}

/// Publishes, from rows that are already journalled, the events that `is_missing` picks. Returns how many.
/// The others are in the stream at `found_by` or below.
pub(crate) async fn republish(
    shared: &Shared,
    mut ids: &[Version],
    (found_by, salt): (u64, Option<u64>),
    is_missing: impl Fn(&Envelope) -> bool,
) -> Result<usize, Error> {
    let mut count = 0;
    while !ids.is_empty() {
        let asked = &ids[..ids.len().min(BATCH)];
        let found = shared.store.session().await?.rows(asked).await?;
        let done = found.last().map_or(asked.len(), |last| asked.partition_point(|&id| id <= last.id));
        ids = &ids[done..];
        let mut rows = Vec::new();
        for row in found {
            let mut events = record::unpack::<Row>(row.id, &row.body)?.events;
            events.retain(&is_missing);
            count += events.len();
            rows.push((row.id, events));
        }
        // A mark speaks for all of a row's events, also those that were not published again.
        let marks =
            Vec::from_iter(publish(shared, rows, salt).await?.into_iter().map(|(id, last)| (id, last.max(found_by))));
        if !marks.is_empty() {
            let mut session = shared.store.session().await?;
            Records::new(session.begin().await?).commit(None, Changes { marks, ..Changes::default() }).await?;
        }
    }
    Ok(count)
}
