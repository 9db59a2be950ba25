//! Runs the SQL that a service's builder was given for each start.

use std::time::Duration;

use pavane_protocol::Timestamp;
use sqlx::Executor;
use tokio::time::timeout;

use crate::record::{RecordKey, Records};
use crate::store::{Changes, Sql, SqlErrorClass, Store, StoreError, WaitLimit};
use crate::{Error, ErrorKind};

/// The SQL may be a long migration.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) async fn run(store: &dyn Store, sql: &'static str) -> Result<(), Error> {
    let mut session = store.session().await?;
    let mut records = Records::new(session.begin().await?);

    // Writing this record first makes the replicas take turns.
    let key = RecordKey::<Timestamp>::local("set-up");
    records.load(vec![key.untyped()]).await?;
    let now = records.now;
    records.put(&key, &now, None);
    records.write(None, Changes::default()).await?;

    let connection = records.begin_savepoint(WaitLimit::Unlimited).await?;
    let Ok(result) = timeout(SET_UP_TIMEOUT, execute(connection, sql)).await else {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            "the set-up SQL took over an hour",
        ));
    };
    result.map_err(explain)?;
    records.tx.commit().await?;
    Ok(())
}

async fn execute(connection: Option<Sql<'_>>, sql: &'static str) -> sqlx::Result<()> {
    match connection {
        Some(Sql::Sqlite(connection)) => {
            connection.execute(sql).await?;
        }
        #[cfg(feature = "postgres")]
        Some(Sql::Postgres(connection)) => {
            connection.execute(sql).await?;
        }
        // A test's store in memory has no SQL.
        None => {}
    }
    Ok(())
}

/// An error in the SQL ends the start. An outage is waited for.
fn explain(error: sqlx::Error) -> Error {
    let class = SqlErrorClass::of(&error);
    match StoreError::from(error) {
        StoreError::Data(cause) | StoreError::Unavailable(cause)
            if matches!(class, SqlErrorClass::Access | SqlErrorClass::Refused) =>
        {
            cause
                .context("the set-up SQL failed")
                .into_error(ErrorKind::InvalidSetting)
        }
        error => error.into(),
    }
}
