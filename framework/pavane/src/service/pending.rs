//! A change that has been described and not yet made.

use futures_util::future::BoxFuture;

use super::Service;
use crate::ErrorKind;
use crate::handler::call::Origin;
use crate::record::Redo;
use crate::record::key::Key;
use crate::store::StoreError;
use crate::turn::Turn;
use crate::turn::input::{Act, Input, Reply};
use crate::{Call, Error, Sql};

/// A conflict inside a caller's transaction is tried again this often, before the caller has to start over.
const TRIES_WITHIN: usize = 5;

type Finish<T> = Box<dyn FnOnce(Reply) -> Result<T, Error> + Send>;

/// A change to a service's store. Awaiting it commits it, with a sync.
#[must_use = "nothing happens until it is awaited"]
pub struct Pending<'a, T> {
    service: &'a Service,
    pub(super) task: Result<(Key, Act), Error>,
    transaction: Option<Sql<'a>>,
    finish: Finish<T>,
}

impl<'a, T> Pending<'a, T> {
    pub(super) fn new(
        service: &'a Service,
        task: Result<(Key, Act), Error>,
        finish: impl FnOnce(Reply) -> Result<T, Error> + Send + 'static,
    ) -> Self {
        Self {
            service,
            task,
            transaction: None,
            finish: Box::new(finish),
        }
    }

    /// Makes the change inside the caller's own `sqlx` transaction, on the database of the service's store.
    ///
    /// If that is rolled back, nothing is published. Commit it before waiting for a verdict.
    pub fn within(self, transaction: impl Into<Sql<'a>>) -> Self {
        Self {
            transaction: Some(transaction.into()),
            ..self
        }
    }
}

impl<'a, T: 'a> IntoFuture for Pending<'a, T> {
    type Output = Result<T, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            service,
            task,
            transaction,
            finish,
        } = self;
        Box::pin(async move {
            let is_final = matches!(task, Ok((_, Act::Cancel(_) | Act::Finish(_))));
            let (key, act) = task?;
            service
                .shared
                .admission
                .check(&service.shared.service.config, &act)?;
            let input = Input::Task(key, act);
            if service.shared.service.is_passive {
                return Err(Error::new(
                    ErrorKind::WrongService,
                    "a passive service changes nothing but its views",
                ));
            }
            finish(match transaction {
                Some(sql) => Box::pin(within(service, sql, &input)).await?,
                None if is_final => service.shared.turns.submit_durably(input).await?,
                None => service.shared.turns.submit(input).await?,
            })
        })
    }
}

pub(super) fn unexpected(reply: Reply) -> Error {
    Error::new(
        ErrorKind::TypeMismatch,
        format!("a turn gave the wrong kind of answer: {reply:?}"),
    )
}

async fn within(service: &Service, mut sql: Sql<'_>, input: &Input) -> Result<Reply, Error> {
    let shared = &service.shared;
    let mut tries = 0;
    loop {
        tries += 1;
        let attempt = async {
            let mut turn = Turn::new(shared, shared.database.store.join(sql.reborrow()).await?);
            turn.set_joined();
            turn.apply(&[input]).await?;
            // The rest of the transaction is in no journal, so a recovery must say that it is lost.
            let origin = Origin {
                saga: turn.first_saga(),
                ..Origin::default()
            };
            turn.redo.push(Redo {
                call: Call::direct(
                    origin,
                    turn.now(),
                    pavane_protocol::EventId(uuid::Uuid::nil()),
                ),
                replay: None,
            });
            let (tx, after_commit) = turn.write().await?;
            tx.commit().await.map(|()| after_commit)
        };
        match attempt.await {
            Err(StoreError::Conflict(_)) if tries < TRIES_WITHIN => {}
            Err(error) => return Err(error.into()),
            Ok(mut after_commit) => {
                if let Some(row) = &after_commit.written.row {
                    shared
                        .joined
                        .add(row.log.id, after_commit.written.earliest_due);
                }
                shared.metrics.record(after_commit.measures);
                return match after_commit.replies.pop().unwrap_or_default() {
                    Reply::Refused(error) => Err(error),
                    reply => Ok(reply),
                };
            }
        }
    }
}
