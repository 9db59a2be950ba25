//! Publishes the events of rows that a store has just got back from its journal.

use pavane_protocol::Version;

use super::BATCH;
use super::publish::publish;
use crate::Error;
use crate::record::{self, Row};
use crate::shared::Shared;
use crate::store::SentMark;
use crate::tasks::audit::Writes;

/// Publishes the events of these rows, and marks the rows.
pub(crate) async fn republish(shared: &Shared, mut ids: &[Version]) -> Result<(), Error> {
    let mut writes = Writes::open(shared).await?;
    while !ids.is_empty() {
        let asked = &ids[..ids.len().min(BATCH)];
        let found = shared.database.store.session().await?.rows(asked).await?;
        ids = &ids[found.last().map_or(asked.len(), |last| {
            asked.partition_point(|&id| id <= last.id)
        })..];
        let rows: Vec<Row> = found
            .iter()
            .map(|row| record::unpack(row.id, &row.body))
            .collect::<Result<_, _>>()?;
        let last = publish(
            shared,
            &Vec::from_iter(rows.iter().flat_map(|row| &row.events)),
            None,
        )
        .await?;
        writes
            .mark(
                shared,
                found
                    .iter()
                    .map(|row| SentMark {
                        row: row.id,
                        sequence: last,
                    })
                    .collect(),
            )
            .await?;
    }
    Ok(())
}
