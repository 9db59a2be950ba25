//! Finds out whether a pooler shares the server's connections between its clients.
//!
//! Behind such a pooler, a setting that outlasts a transaction reaches other clients. And unless the pooler keeps track
//! of prepared statements, one client's statement can run in place of another's.

use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};

/// A pooler may hand out its connections in turn or at random, so one look is not enough.
const ROUNDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pooling {
    /// A client keeps its connection: there is no pooler, or one in session mode.
    Session,
    /// Each transaction may get another connection.
    Transaction,
    /// The same, and prepared statements do not follow their client.
    TransactionWithoutStatements,
}

/// Lets two clients take turns, and watches which of the server's processes answer them.
pub(super) async fn probe(options: &PgConnectOptions) -> sqlx::Result<Pooling> {
    let mut clients = [
        PgConnection::connect_with(options).await?,
        PgConnection::connect_with(options).await?,
    ];
    let pooling = take_turns(&mut clients).await;
    for mut client in clients {
        // This only tidies up. A pooler that does not track statements would keep them for its next client.
        let _ = client.clear_cached_statements().await;
        let _ = client.close().await;
    }
    match pooling {
        // The statement's name is unknown or taken, or it stands for another statement.
        Err(sqlx::Error::Database(error))
            if matches!(error.code().as_deref(), Some("26000" | "42P05")) =>
        {
            Ok(Pooling::TransactionWithoutStatements)
        }
        pooling => pooling,
    }
}

async fn take_turns(clients: &mut [PgConnection; 2]) -> sqlx::Result<Pooling> {
    // The driver prepares each client's statement under the same name.
    let statements = ["SELECT 0, pg_backend_pid()", "SELECT 1, pg_backend_pid()"];
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut processes = [0; 2];
        for (index, client) in clients.iter_mut().enumerate() {
            let (number, process): (i32, i32) =
                sqlx::query_as(statements[index]).fetch_one(client).await?;
            if number != index as i32 {
                return Ok(Pooling::TransactionWithoutStatements);
            }
            processes[index] = process;
        }
        rounds.push(processes);
    }
    let first = rounds[0];
    Ok(
        if first[0] != first[1] && rounds.iter().all(|&round| round == first) {
            Pooling::Session
        } else if clients[0].cached_statements_size() == 0 {
            // Without a cache, the driver prepares and runs a statement in two steps, between which it can be replaced.
            Pooling::TransactionWithoutStatements
        } else {
            Pooling::Transaction
        },
    )
}
