//! Takes committed rows from the log to the journal, and then their events to the stream.

use std::time::Duration;

use pavane_protocol::Version;
use tokio::time::{Instant, timeout_at};

use crate::Error;
use crate::ErrorKind;
use crate::bus::Stream;
use crate::handles::peers::Note;
use crate::handles::watchers::Decided;
use crate::record::key::Tag;
use crate::record::{self, Row, SagaRecord};
use crate::shared::Shared;
use crate::store::{
    Borrowed, CachedSession, OutboxRow, READ_BYTES, SentMark, Session, StoreError, StoreResult,
};
use crate::tasks::election::Intent;
use crate::tasks::journal::{self, Journal};

const BATCH: usize = 512;
/// Finds a commit whose wake-up was lost, and a loss in an idle journal.
const POLL: Duration = Duration::from_secs(1);
const VERDICTS_PER_NOTE: usize = 256;
/// What health calls the relay, and the part of it that sends refused events again.
const RELAY: &str = "relay";

pub(crate) async fn run(shared: &Shared) {
    // A later leader may have audited a loss since an earlier term's marks were made.
    shared.sent_marks.clear();
    let relay = || async {
        shared.bus.prepare(&Stream::Events).await?;
        if shared.service.is_passive {
            shared.database.verification.begin_comparison();
            let epoch = Some(
                shared
                    .database
                    .store
                    .session()
                    .await?
                    .load_unlocked(&[])
                    .await?
                    .epoch,
            );
            shared.heartbeat.send(Intent::SetVerified(epoch)).await?;
            shared.database.verification.until_in_doubt().await;
        } else {
            // Marks that cannot be saved are dropped, and their rows published again.
            let _ = shared.sent_marks.save().await;
            shared.sent_marks.clear();
            shared.database.verification.begin_comparison();
            let journal = journal::open(shared).await?;
            shared
                .heartbeat
                .send(Intent::SetVerified(journal.epoch))
                .await?;
            tokio::select! { biased;
                () = shared.database.verification.until_in_doubt() => {}
                Err(error) = shared.sent_marks.keep_saving() => return Err(error),
                Err(error) = pump(shared, journal) => return Err(error),
            }
        }
        Err(Error::new(
            ErrorKind::StoreUnverified,
            "it has to be compared with the stream again",
        ))
    };
    shared
        .lifecycle
        .supervisor(RELAY)
        .supervise(|| async { relay().await.map_err(stop_if_damaged) })
        .await;
}

/// Later rows depend on a damaged one, and its events cannot be had from anywhere else. So there is no going round it.
fn stop_if_damaged(error: Error) -> Error {
    match error {
        Error::Damaged(problem) => Error::new(
            ErrorKind::CorruptStore,
            format!("the log cannot be published, because {problem}"),
        ),
        error => error,
    }
}

async fn pump(shared: &Shared, mut journal: Journal) -> Result<(), Error> {
    let (mut session, mut checked, mut last) = (CachedSession::default(), Instant::now(), None);
    loop {
        // A snapshot has to know the lowest row that is unsent, which only the store does.
        let handed = shared
            .handover
            .take(last.filter(|_| !journal.is_snapshotting()));
        let rows = match handed {
            Some(rows) => rows,
            None => {
                read(
                    shared,
                    connected(shared, &mut session, journal.epoch).await?,
                )
                .await?
            }
        };
        let lowest = rows.first().map(|(log, _)| log.id);
        last = last.max(rows.last().map(|(log, _)| log.id));
        if !rows.is_empty() {
            session.idle(relay(shared, &mut journal, rows)).await?;
        }
        if checked.elapsed() >= POLL || journal.is_filling() {
            session.idle(journal.check(shared)).await?;
            if checked.elapsed() >= POLL {
                shared.lifecycle.stalls.clear(RELAY);
            }
            checked = Instant::now();
            shared.handover.miss();
        }
        if journal.is_snapshotting() {
            let session = connected(shared, &mut session, journal.epoch).await?;
            journal.continue_snapshot(shared, session, lowest).await?;
        } else {
            let _ = session
                .idle(timeout_at(checked + POLL, shared.handover.changed()))
                .await;
        }
    }
}

/// No connection outlasts a database's going back, so only a new one has to be checked.
async fn connected<'s>(
    shared: &Shared,
    session: &'s mut CachedSession,
    epoch: Option<i64>,
) -> StoreResult<&'s mut dyn Session> {
    let Borrowed { session, is_new } = session.get(&*shared.database.store).await?;
    if is_new && Some(session.load_unlocked(&[]).await?.epoch) != epoch {
        return Err(StoreError::Unverified(
            "the database has restarted or gone back".into(),
        ));
    }
    Ok(session)
}

/// Selecting what is unsent, and not what lies above a cursor, finds a row that commits late.
async fn read(shared: &Shared, session: &mut dyn Session) -> StoreResult<Vec<(OutboxRow, Row)>> {
    let rows = session
        .unsent(&shared.sent_marks.unsaved_rows(), BATCH)
        .await?;
    if rows.len() == BATCH || rows.iter().map(|row| row.body.len()).sum::<usize>() >= READ_BYTES {
        shared.handover.miss();
    }
    rows.into_iter()
        .map(|log| record::unpack(log.id, &log.body).map(|row| (log, row)))
        .collect()
}

async fn relay(
    shared: &Shared,
    journal: &mut Journal,
    rows: Vec<(OutboxRow, Row)>,
) -> Result<(), Error> {
    let (log, rows): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let ids = Vec::from_iter(log.iter().map(|row| row.id));
    shared
        .database
        .store
        .rewind_detector()
        .note_committed(ids.iter().copied().max().unwrap_or_default());
    journal
        .add_rows(shared, log, rows.iter().any(|row| !row.redo.is_empty()))
        .await?;
    announce(shared, &ids, &rows).await;

    let _publishing = shared.sent_marks.begin_publishing().await;
    let last = shared
        .publisher
        .publish(
            &Vec::from_iter(rows.iter().flat_map(|row| &row.events)),
            None,
        )
        .await?;
    let mark = |(id, row): (Version, &Row)| SentMark {
        row: id,
        sequence: if row.events.is_empty() { 1 } else { last },
    };
    let marks = Vec::from_iter(ids.into_iter().zip(&rows).map(mark));
    journal.note_sent(&marks);
    shared.sent_marks.add(marks, journal.position());
    Ok(())
}

/// Tells those who wait, here and on the other replicas, what is now in the journal.
async fn announce(shared: &Shared, ids: &[Version], rows: &[Row]) {
    let has_peers = shared.membership.has_peers();
    let sagas = rows.iter().flat_map(|row| &row.writes);
    let sagas = sagas.filter(|write| {
        write.key.is(Tag::Owner) && (has_peers || shared.durability.watchers.is_watched(&write.key))
    });
    let sagas = sagas.filter_map(|write| {
        let record: SagaRecord = record::decode(&write.key, &write.value).ok()?;
        Some((write.key.clone(), Decided::of(&record)?))
    });
    let sagas = Vec::from_iter(sagas);
    if has_peers {
        let mut parts = sagas.chunks(VERDICTS_PER_NOTE);
        shared
            .bus
            .broadcast(record::encode(&Note::Journalled {
                rows: ids.into(),
                verdicts: parts.next().unwrap_or_default().into(),
            }))
            .await;
        for part in parts {
            shared
                .bus
                .broadcast(record::encode(&Note::Journalled {
                    rows: Vec::new(),
                    verdicts: part.into(),
                }))
                .await;
        }
    }
    shared.durability.watchers.announce(ids, sagas);
}
