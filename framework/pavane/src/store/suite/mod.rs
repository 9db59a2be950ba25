//! What every back end must do. The back ends in memory run these checks from `testing`.

mod databases;
mod overlapping;

use pavane_protocol::{Timestamp, Version};

pub(crate) use self::overlapping::overlapping_suite;
use super::{
    Changes, Direction, DueRecord, IfLocked, Key, MarkedRow, OutboxRow, Record, SentMark, Store,
    StoreResult, WENT_BACK,
};

/// Runs on an empty store. Each check builds on what the checks before it have left there.
pub(crate) async fn suite(store: &dyn Store) -> StoreResult<()> {
    inserted_records_are_found(store).await?;
    due_records_come_earliest_first(store).await?;
    a_dropped_transaction_leaves_nothing(store).await?;
    records_are_updated_and_deleted(store).await?;
    a_row_that_commits_below_a_sent_one_is_found(store).await?;
    sent_rows_are_read_in_either_direction(store).await?;
    pruning_spares_unsent_unaudited_and_newest_rows(store).await?;
    an_outbox_that_lacks_a_committed_row_has_gone_back(store).await
}

fn record(key: &[u8], version: u64, due: Option<i64>) -> Record {
    Record {
        key: Key::of(key),
        version: Version(version),
        due: due.map(Timestamp::from_micros),
        value: [key, b"\0"].concat().into(),
    }
}

/// More records than fit one statement, with keys that are not text.
fn many_records() -> Vec<Record> {
    (0..700u16)
        .map(|number| record(&[&b"k\0"[..], &number.to_be_bytes()].concat(), 1, None))
        .collect()
}

fn many_keys() -> Vec<Key> {
    many_records()
        .into_iter()
        .map(|record| record.key)
        .collect()
}

fn row(id: u64) -> OutboxRow {
    OutboxRow {
        id: Version(id),
        body: id.to_string().into(),
    }
}

fn mark(id: u64, sequence: u64) -> SentMark {
    SentMark {
        row: Version(id),
        sequence,
    }
}

fn marked_row(id: u64, sequence: u64) -> MarkedRow {
    MarkedRow {
        row: row(id),
        sequence,
    }
}

fn new_rows(rows: Vec<OutboxRow>) -> Changes {
    Changes {
        rows,
        ..Changes::default()
    }
}

fn new_marks(marks: Vec<SentMark>) -> Changes {
    Changes {
        marks,
        ..Changes::default()
    }
}

fn new_records(inserts: Vec<Record>) -> Changes {
    Changes {
        inserts,
        ..Changes::default()
    }
}

async fn commit(store: &dyn Store, changes: Changes) -> StoreResult<()> {
    let mut session = store.session().await?;
    let mut tx = session.begin().await?;
    tx.write(changes).await?;
    tx.commit().await
}

async fn inserted_records_are_found(store: &dyn Store) -> StoreResult<()> {
    let records = many_records();
    let keys = many_keys();
    let changes = Changes {
        inserts: records.clone(),
        rows: vec![row(30), row(10)],
        ..Changes::default()
    };
    commit(store, changes).await?;
    let mut session = store.session().await?;

    let last_in_range = session.nth_key(&keys[0], &keys[699], 698).await?;
    assert_eq!(last_in_range.as_ref(), Some(&keys[698]));
    assert_eq!(session.nth_key(&keys[0], &keys[699], 699).await?, None);
    let scanned = session.scan(&keys[5], &Key::of(b"l"), 3).await?;
    assert_eq!(scanned, records[5..8]);

    let wanted = [keys, vec![Key::of(b"none")]].concat();
    let mut tx = session.begin().await?;
    let mut loaded = tx.load(&wanted, &[], IfLocked::Wait).await?;
    loaded.records.sort_by(|a, b| a.key.cmp(&b.key));
    assert_eq!(loaded.records, records);
    assert_eq!(loaded.last_row, Version(30));
    Ok(())
}

async fn due_records_come_earliest_first(store: &dyn Store) -> StoreResult<()> {
    let records = vec![record(b"late", 1, Some(20)), record(b"soon", 1, Some(10))];
    commit(store, new_records(records)).await?;

    let due = |key: &[u8], micros| DueRecord {
        key: Key::of(key),
        due: Timestamp::from_micros(micros),
    };
    let schedule = store.session().await?.due(5).await?;
    assert_eq!(schedule.records, [due(b"soon", 10), due(b"late", 20)]);
    Ok(())
}

async fn a_dropped_transaction_leaves_nothing(store: &dyn Store) -> StoreResult<()> {
    let changes = Changes {
        deletes: many_keys(),
        rows: vec![row(40)],
        ..Changes::default()
    };
    let mut session = store.session().await?;
    session.begin().await?.write(changes).await?;

    assert_eq!(session.get(&many_keys()).await?.len(), 700);
    assert!(!session.was_committed(&row(40)).await?);
    assert!(session.was_committed(&row(30)).await?);
    Ok(())
}

async fn records_are_updated_and_deleted(store: &dyn Store) -> StoreResult<()> {
    let changes = Changes {
        updates: vec![record(b"soon", 2, None)],
        deletes: many_keys(),
        absent: vec![Key::of(b"none")],
        ..Changes::default()
    };
    commit(store, changes).await?;

    let mut session = store.session().await?;
    assert_eq!(
        session.scan(&Key::of(b""), &Key::of(b"z"), 10).await?,
        [record(b"late", 1, Some(20)), record(b"soon", 2, None)]
    );
    Ok(())
}

async fn a_row_that_commits_below_a_sent_one_is_found(store: &dyn Store) -> StoreResult<()> {
    commit(store, new_marks(vec![mark(30, 7)])).await?;
    commit(store, new_rows(vec![row(20), row(50)])).await?;
    let mut session = store.session().await?;

    let unsent = session.unsent(&[Version(10)], 10).await?;
    assert_eq!(unsent, [row(20), row(50)]);
    let unsent_range = session.unsent_range().await?;
    assert_eq!(unsent_range, Some(Version(10)..=Version(50)));
    assert!(session.has_unsent(3).await?);
    assert!(!session.has_unsent(4).await?);

    let sent_range = session.sent_range(6).await?;
    assert_eq!(sent_range, Some(Version(30)..=Version(30)));
    assert_eq!(session.sent_range(7).await?, None);
    Ok(())
}

async fn sent_rows_are_read_in_either_direction(store: &dyn Store) -> StoreResult<()> {
    use Direction::{NewestFirst, OldestFirst};

    commit(store, new_marks(vec![mark(20, 9), mark(50, 1)])).await?;
    let mut session = store.session().await?;
    let all = Version(20)..=Version(50);
    let middle = Version(21)..=Version(49);

    assert_eq!(
        session.sent_after(1, all.clone(), OldestFirst, 9).await?,
        [marked_row(20, 9), marked_row(30, 7)]
    );
    assert_eq!(
        session.sent_after(0, all, NewestFirst, 2).await?,
        [marked_row(50, 1), marked_row(30, 7)]
    );
    assert_eq!(
        session.sent_after(0, middle, OldestFirst, 9).await?,
        [marked_row(30, 7)]
    );
    Ok(())
}

async fn pruning_spares_unsent_unaudited_and_newest_rows(store: &dyn Store) -> StoreResult<()> {
    let mut session = store.session().await?;

    assert_eq!(session.prune(Version(99), 8, 10).await?, 1);

    let ids = [Version(10), Version(20), Version(30), Version(50)];
    let left = session.existing_rows(&ids).await?;
    assert_eq!(left, [Version(10), Version(20), Version(50)]);
    Ok(())
}

async fn an_outbox_that_lacks_a_committed_row_has_gone_back(store: &dyn Store) -> StoreResult<()> {
    let detector = store.rewind_detector();
    let mut session = store.session().await?;
    detector.reset();
    let epoch = session.load_unlocked(&[]).await?.epoch;
    assert_ne!(epoch, WENT_BACK);

    detector.note_committed(Version(60));
    let mut tx = session.begin().await?;
    assert_eq!(tx.load(&[], &[], IfLocked::Wait).await?.epoch, WENT_BACK);
    drop(tx);

    detector.reset();
    assert_eq!(session.load_unlocked(&[]).await?.epoch, epoch);
    Ok(())
}
