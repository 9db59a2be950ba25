//! Chooses the quicker way to find the runs that have a search term with some prefix.

use pavane::Error;
use uuid::Uuid;

use crate::db::{Db, Statement};
use crate::tables::text_list;

/// A prefix that this many terms have is common.
const COMMON_MATCHES: i64 = 10_000;

/// How many of the newest runs are tested for a common prefix before the index is asked.
const RECENT_RUNS: i64 = 2000;

pub enum PrefixSearch<'a> {
    /// Few terms have the prefix, so the index of terms leads to their runs.
    Rare(&'a [u8]),
    /// Many terms have it, so it is quicker to walk the runs from the newest, and test each.
    Common(&'a [u8]),
}

impl<'a> PrefixSearch<'a> {
    pub async fn choose(db: &mut Db<'_>, prefix: &'a [u8]) -> Result<Self, Error> {
        let count = db.statement("SELECT count(*) AS matches FROM (");
        let row = push_matching_runs(count, prefix)
            .push_limit(COMMON_MATCHES)
            .push(") AS few")
            .fetch_first()
            .await?;
        match row {
            Some(row) if row.get::<i64>("matches")? >= COMMON_MATCHES => Ok(Self::Common(prefix)),
            _ => Ok(Self::Rare(prefix)),
        }
    }

    /// Appends the condition that a row of `tracker_run` has a term with the prefix.
    pub fn push_condition<'s>(&self, statement: Statement<'s>) -> Statement<'s> {
        match self {
            Self::Rare(prefix) => push_matching_runs(statement.push("run IN ("), prefix).push(")"),
            Self::Common(prefix) => {
                statement.push_contains("terms", text_list::prefix_pattern(prefix))
            }
        }
    }

    /// Lowers the id below which the search begins, where that loses no match.
    ///
    /// A prefix may be common among old runs only. The walk should not cross all the newer ones.
    pub async fn narrow(&self, db: &mut Db<'_>, until: Uuid) -> Result<Uuid, Error> {
        let Self::Common(prefix) = self else {
            return Ok(until);
        };

        let recent_match = db
            .statement("SELECT 1 FROM (SELECT terms FROM tracker_run WHERE run < ")
            .bind(until)
            .push(" ORDER BY run DESC")
            .push_limit(RECENT_RUNS)
            .push(") AS recent WHERE ")
            .push_contains("terms", text_list::prefix_pattern(prefix))
            .push(" LIMIT 1")
            .fetch_first()
            .await?;
        if recent_match.is_some() {
            return Ok(until);
        }

        let newest_match = push_matching_runs(db.statement(""), prefix)
            .push(" AND run < ")
            .bind(until)
            .push(" ORDER BY run DESC LIMIT 1")
            .fetch_first()
            .await?;
        match newest_match {
            Some(row) => Ok(Uuid::from_u128(row.id("run")?.as_u128() + 1)),
            None => Ok(Uuid::nil()),
        }
    }
}

/// Appends a query of the index for the runs that have a term with the prefix.
fn push_matching_runs<'s>(statement: Statement<'s>, prefix: &[u8]) -> Statement<'s> {
    statement
        .push("SELECT run FROM tracker_term WHERE term >= ")
        .bind(prefix.to_vec())
        .push(" AND term < ")
        .bind(text_list::prefix_end(prefix))
}
