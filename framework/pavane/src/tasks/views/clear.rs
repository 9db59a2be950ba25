//! Deletes a generation of a view that has been replaced.

use std::time::Duration;

use pavane_protocol::EventId;

use crate::handler::method::Method;
use crate::handler::registry::{Folds, View};
use crate::handles::database::Database;
use crate::record::key::Key;
use crate::record::{Origin, Records, ViewState};
use crate::store::{Changes, SavepointEnd, SavepointOutcome, WaitLimit};
use crate::{Call, Context, Error, ErrorKind, Failure};

/// Readers that looked up the old generation just before the swap have this long to finish with it.
const GRACE: Duration = Duration::from_secs(5);
const DELETED_AT_ONCE: usize = 4096;
/// The view's `clear` method may have a great many rows to delete.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) async fn clear(database: &Database, view: &View, generation: u32) -> Result<(), Error> {
    tokio::time::sleep(GRACE).await;
    delete_records(database, view, generation).await?;
    if let Folds::Handlers {
        clear: Some(method),
        ..
    } = &view.folds
    {
        clear_tables(database, view, generation, method).await?;
    }

    let forget =
        |state: &mut ViewState, _, _| state.retired.retain(|&retired| retired != generation);
    database
        .edit(&ViewState::key(&view.stored_name), forget)
        .await?;
    Ok(())
}

async fn delete_records(database: &Database, view: &View, generation: u32) -> Result<(), Error> {
    let prefix = Key::in_view(&view.stored_name, generation, &[]);
    let mut session = database.store.session().await?;
    loop {
        let found = session
            .scan(&prefix, &prefix.prefix_end(), DELETED_AT_ONCE)
            .await?;
        if found.is_empty() {
            return Ok(());
        }
        let keys: Vec<Key> = found.into_iter().map(|record| record.key).collect();
        let mut records = Records::new(session.begin().await?);
        records.load(keys.clone()).await?;
        for key in &keys {
            records.delete(key);
        }
        database.commit(records, Changes::default()).await?;
    }
}

/// Runs the view's own `clear` method, which deletes the generation's rows from the user's tables.
async fn clear_tables(
    database: &Database,
    view: &View,
    generation: u32,
    method: &Method,
) -> Result<(), Error> {
    let refused = |failure: Failure| Error::new(ErrorKind::StoreRefused, failure.message);
    let mut session = database.store.session().await?;
    let mut records = Records::new(session.begin().await?);
    // This reads the store's clock.
    records.load(Vec::new()).await?;

    let mut call = Call::direct(Origin::default(), records.now, EventId(uuid::Uuid::nil()));
    call.scope = Some((view.stored_name.clone(), generation));
    let mut context = Context::new(call);
    let prepared = method.prepare(&context, &[]).map_err(refused)?;
    let connection = records.begin_savepoint(WaitLimit::Unlimited).await?;
    let outcome = prepared
        .run_within(CLEAR_TIMEOUT, &mut context, connection)
        .await;

    let end = if outcome.is_ok() {
        SavepointEnd::Keep
    } else {
        SavepointEnd::RollBack
    };
    let statements = records.end_savepoint(end).await?;
    outcome.map_err(refused)?;
    if statements != SavepointOutcome::Kept {
        return Err(refused(Failure::retry("a statement failed")));
    }
    database.commit(records, Changes::default()).await?;
    Ok(())
}
