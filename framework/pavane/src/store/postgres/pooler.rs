//! Finds out whether a pooler shares the server's connections between its clients.
//!
//! Behind such a pooler, a setting that outlasts a transaction reaches other clients. And unless
//! the pooler keeps track of prepared statements, one client's statement can run in place of
//! another's.

use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};

/// A pooler may hand out its connections in turn or at random, so one round is not enough.
const ROUNDS: usize = 4;
/// One statement for each client. The driver prepares both under the same name, and the first
/// column shows which of them the server ran.
const STATEMENTS: [&str; 2] = ["SELECT 0, pg_backend_pid()", "SELECT 1, pg_backend_pid()"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pooling {
    /// A client keeps its connection: there is no pooler, or one in session mode.
    Session,
    /// Each transaction may get another connection.
    Transaction,
    /// Each transaction may get another connection, and prepared statements do not follow their
    /// client there.
    TransactionWithoutStatements,
}

/// Lets two clients take turns, and watches which of the server's processes answer them.
pub(super) async fn probe(options: &PgConnectOptions) -> sqlx::Result<Pooling> {
    let mut clients = [
        PgConnection::connect_with(options).await?,
        PgConnection::connect_with(options).await?,
    ];
    let outcome = take_turns(&mut clients).await;

    // A pooler that does not track statements would keep them for its next client. This only tidies
    // up, so its errors do not matter.
    for mut client in clients {
        let _ = client.clear_cached_statements().await;
        let _ = client.close().await;
    }

    match outcome {
        // The statement's name is unknown, or is taken already.
        Err(sqlx::Error::Database(error))
            if matches!(error.code().as_deref(), Some("26000" | "42P05")) =>
        {
            Ok(Pooling::TransactionWithoutStatements)
        }
        outcome => outcome,
    }
}

async fn take_turns(clients: &mut [PgConnection; 2]) -> sqlx::Result<Pooling> {
    let mut rounds = [[0; 2]; ROUNDS];
    for processes in &mut rounds {
        for (index, client) in clients.iter_mut().enumerate() {
            let (statement_run, process): (i32, i32) =
                sqlx::query_as(STATEMENTS[index]).fetch_one(client).await?;
            if statement_run != index as i32 {
                return Ok(Pooling::TransactionWithoutStatements);
            }
            processes[index] = process;
        }
    }

    if each_keeps_its_process(&rounds) {
        return Ok(Pooling::Session);
    }
    // Without a cache, the driver prepares a statement and runs it in two steps. Another client can
    // replace the statement between them.
    if clients[0].cached_statements_size() == 0 {
        return Ok(Pooling::TransactionWithoutStatements);
    }
    Ok(Pooling::Transaction)
}

/// Each round holds the ids of the processes that answered the two clients.
fn each_keeps_its_process(rounds: &[[i32; 2]; ROUNDS]) -> bool {
    let first = rounds[0];
    first[0] != first[1] && rounds.iter().all(|round| *round == first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_is_shared_or_swapped_shows_a_pooler() {
        assert!(each_keeps_its_process(&[[1, 2]; ROUNDS]));
        assert!(!each_keeps_its_process(&[[1, 1]; ROUNDS]));
        assert!(!each_keeps_its_process(&[[1, 2], [1, 2], [2, 1], [1, 2]]));
    }
}
