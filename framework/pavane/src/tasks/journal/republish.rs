//! Publishes the events of outbox rows that a store has just got back from its journal.

use pavane_protocol::Version;

use crate::Error;
use crate::record::{self, Row};
use crate::store::{SentMark, Store};
use crate::tasks::audit::WriteChain;
use crate::tasks::publisher::Publisher;

const BATCH_ROWS: usize = 512;

/// Publishes the events of these rows, whose ids are in order, and gives the rows their sent marks.
pub(super) async fn republish(
    store: &dyn Store,
    publisher: &Publisher,
    mut writes: WriteChain,
    ids: &[Version],
) -> Result<(), Error> {
    let mut remaining = ids;
    while !remaining.is_empty() {
        let batch = &remaining[..remaining.len().min(BATCH_ROWS)];
        let found = store.session().await?.rows(batch).await?;
        // A read of large rows stops early.
        let covered = match found.last() {
            Some(last) => batch.partition_point(|&id| id <= last.id),
            None => batch.len(),
        };
        remaining = &remaining[covered..];

        let mut rows: Vec<Row> = Vec::with_capacity(found.len());
        for row in &found {
            rows.push(record::unpack(row.id, &row.body)?);
        }
        let events: Vec<_> = rows.iter().flat_map(|row| &row.events).collect();
        let sequence = publisher.publish(&events, None).await?;

        let marks = found
            .iter()
            .map(|row| SentMark {
                row: row.id,
                sequence,
            })
            .collect();
        writes.save_sent_marks(marks).await?;
    }
    Ok(())
}
