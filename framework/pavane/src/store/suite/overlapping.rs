//! What a back end must do if its transactions run side by side.

use std::time::Duration;

use super::{commit, new_records, record};
use crate::store::{Changes, IfLocked, Key, Loaded, Store, StoreError, StoreResult};

/// Each check builds on what the checks before it have left in the store.
pub(crate) async fn overlapping_suite(store: &dyn Store) -> StoreResult<()> {
    a_key_that_was_read_as_absent_conflicts_once_it_exists(store).await?;
    whoever_waits_for_a_reserved_key_finds_what_was_written(store).await?;
    a_load_that_must_not_wait_fails_only_while_a_record_is_locked(store).await
}

/// Loads and reserves the keys in a transaction of their own, which is then dropped.
async fn reserve(store: &dyn Store, keys: &[Key], if_locked: IfLocked) -> StoreResult<Loaded> {
    let mut session = store.session().await?;
    let mut tx = session.begin().await?;
    tx.load(keys, keys, if_locked).await
}

async fn a_key_that_was_read_as_absent_conflicts_once_it_exists(
    store: &dyn Store,
) -> StoreResult<()> {
    let keys = vec![Key::of(b"absent")];
    let mut session = store.session().await?;
    let mut tx = session.begin().await?;
    assert_eq!(tx.load(&keys, &[], IfLocked::Wait).await?.records, []);

    commit(store, new_records(vec![record(b"absent", 3, None)])).await?;

    let changes = Changes {
        absent: keys,
        ..Changes::default()
    };
    let outcome = tx.write(changes).await;
    assert!(matches!(outcome, Err(StoreError::Conflict(_))));
    Ok(())
}

async fn whoever_waits_for_a_reserved_key_finds_what_was_written(
    store: &dyn Store,
) -> StoreResult<()> {
    let keys = [Key::of(b"reserved")];
    let mut session = store.session().await?;
    let mut tx = session.begin().await?;
    assert_eq!(tx.load(&keys, &keys, IfLocked::Wait).await?.reserved, keys);

    let writer = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let changes = Changes {
            updates: vec![record(b"reserved", 4, None)],
            ..Changes::default()
        };
        tx.write(changes).await?;
        tx.commit().await
    };
    let (found, ()) = tokio::try_join!(reserve(store, &keys, IfLocked::Wait), writer)?;

    assert_eq!(found.records, [record(b"reserved", 4, None)]);
    assert_eq!(found.reserved, []);
    Ok(())
}

async fn a_load_that_must_not_wait_fails_only_while_a_record_is_locked(
    store: &dyn Store,
) -> StoreResult<()> {
    let keys = [Key::of(b"reserved"), Key::of(b"unseen")];
    let mut session = store.session().await?;
    let mut tx = session.begin().await?;
    tx.load(&keys[..1], &[], IfLocked::Wait).await?;

    let Err(StoreError::Conflict(cause)) = reserve(store, &keys, IfLocked::Fail).await else {
        panic!("a locked record was no conflict");
    };
    assert!(cause.to_string().contains("is locked"), "{cause}");

    tx.commit().await?;
    let found = reserve(store, &keys, IfLocked::Fail).await?;
    assert_eq!(found.records.len(), 1);
    assert_eq!(found.reserved, keys[1..]);
    Ok(())
}
