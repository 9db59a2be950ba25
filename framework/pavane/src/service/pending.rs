//! A change that has been described, and is made when it is awaited.

use futures_util::future::BoxFuture;

use super::Service;
use crate::replica::Replica;
use crate::store::{StoreError, StoreResult};
use crate::turn::command::{Command, Reply, TypedCommand};
use crate::turn::{AfterCommit, Input, TransactionKind, TurnOptions};
use crate::{Error, ErrorKind, Sql};

/// How often a change inside a caller's transaction is tried, before a conflict is the caller's.
const ATTEMPTS_WITHIN: usize = 5;

type Convert<T> = Box<dyn FnOnce(Reply) -> Result<T, Error> + Send>;

/// A change to a service's store. Awaiting it commits it, and syncs it to disk.
///
/// # Errors
///
/// Each method that returns one lists its own errors. Any of them can also fail with
/// [`Error::Store`] while the database is down, and with [`Error::Stopped`]. Those
/// [may pass](Error::is_transient).
#[must_use = "nothing happens until it is awaited"]
pub struct Pending<'a, T> {
    service: &'a Service,
    /// An error in the arguments is kept until the change is awaited.
    pub(super) command: Result<Command, Error>,
    transaction: Option<Sql<'a>>,
    convert: Convert<T>,
}

impl<'a, T> Pending<'a, T> {
    /// `convert` makes the caller's result from the command's reply.
    pub(super) fn new<C: TypedCommand>(
        service: &'a Service,
        command: Result<C, Error>,
        convert: impl FnOnce(C::Reply) -> Result<T, Error> + Send + 'static,
    ) -> Self {
        Self {
            service,
            command: command.map(C::into_command),
            transaction: None,
            convert: Box::new(move |reply| convert(C::unwrap_reply(reply))),
        }
    }

    /// Makes the change inside your own `sqlx` transaction, which must be on the database of the
    /// service's store.
    ///
    /// If you roll the transaction back, nothing is changed or published. Commit it before you wait
    /// for a verdict.
    pub fn within(mut self, transaction: impl Into<Sql<'a>>) -> Self {
        self.transaction = Some(transaction.into());
        self
    }
}

impl<'a, T: 'a> IntoFuture for Pending<'a, T> {
    type Output = Result<T, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            service,
            command,
            transaction,
            convert,
        } = self;
        Box::pin(async move {
            let reply = submit(&service.replica, command?, transaction).await?;
            convert(reply)
        })
    }
}

async fn submit(
    replica: &Replica,
    command: Command,
    transaction: Option<Sql<'_>>,
) -> Result<Reply, Error> {
    replica.admission.check(&replica.service.config, &command)?;
    if replica.service.is_passive {
        return Err(Error::new(
            ErrorKind::WrongService,
            "a passive service changes nothing but its views",
        ));
    }
    match transaction {
        // The future is large, and most calls do not need it.
        Some(transaction) => Box::pin(apply_within(replica, transaction, command)).await,
        None => replica.turns.submit_untyped(command).await,
    }
}

/// Runs a turn inside the caller's transaction, under a savepoint.
async fn apply_within(
    replica: &Replica,
    mut transaction: Sql<'_>,
    command: Command,
) -> Result<Reply, Error> {
    let input = Input::Command(command);
    let mut attempts = 1;
    let mut after_commit = loop {
        match run_turn(replica, transaction.reborrow(), &input).await {
            Ok(after_commit) => break after_commit,
            Err(StoreError::Conflict(_)) if attempts < ATTEMPTS_WITHIN => attempts += 1,
            Err(error) => return Err(error.into()),
        }
    };

    // The caller has yet to commit, so nothing is dispatched. A task looks out for that commit.
    if let Some(row) = after_commit.written.row_id() {
        replica.joined.add(row, after_commit.written.earliest_due);
    }
    replica.metrics.record(after_commit.measures);
    after_commit.replies.remove(0)
}

async fn run_turn(
    replica: &Replica,
    transaction: Sql<'_>,
    input: &Input,
) -> StoreResult<AfterCommit> {
    let tx = replica.database.store.join(transaction).await?;
    let options = TurnOptions {
        kind: TransactionKind::Callers,
        ..TurnOptions::default()
    };
    let mut turn = replica.factory.begin(tx, options);
    turn.apply(&[input]).await?;
    let (tx, after_commit) = turn.write().await?;
    tx.commit().await?;
    Ok(after_commit)
}
