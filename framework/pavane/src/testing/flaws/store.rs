//! The flaws that a store can have: it forgets records, changes them, or says what is not so.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use pavane_protocol::{Phase, Version};

use super::Flaw;
use crate::record::format::to_stored;
use crate::record::key::{Key, Tag};
use crate::record::{self, Work};
use crate::store::{Changes, Loaded, Record, Store, StoreResult, WENT_BACK};
use crate::tasks::election::Roster;
use crate::testing::hooked_store::{HookedStore, StoreHooks};
use crate::testing::stored_keys;

pub(super) fn wrap(store: Arc<dyn Store>, flaw: Flaw) -> Arc<dyn Store> {
    let hooks = FlawedStore {
        flaw,
        store: store.clone(),
        cache: Mutex::default(),
    };
    HookedStore::wrap(store, hooks)
}

struct FlawedStore {
    flaw: Flaw,
    store: Arc<dyn Store>,
    cache: Mutex<Cache>,
}

/// What the store said earlier, for the flaws that repeat it when it is no longer true.
#[derive(Default)]
struct Cache {
    epoch: i64,
    audit_records: BTreeMap<Key, Record>,
}

#[async_trait]
impl StoreHooks for FlawedStore {
    type Permit = ();

    async fn before_request(&self) -> StoreResult<()> {
        if self.flaw == Flaw::TrustsClock {
            self.store.clock().believe();
        }
        Ok(())
    }

    fn keys_to_reserve<'k>(&self, wanted: &'k [Key]) -> &'k [Key] {
        match self.flaw {
            Flaw::AbsentKeysUnlocked => &[],
            _ => wanted,
        }
    }

    fn after_load(&self, keys: &[Key], loaded: &mut Loaded) {
        match self.flaw {
            Flaw::NoInbox => forget_handled_events(loaded),
            Flaw::ObligationsForgotten => edit_work(loaded, |work| work.owes = None),
            Flaw::BegunCleared => edit_work(loaded, |work| {
                if work
                    .job
                    .as_ref()
                    .is_some_and(|job| job.phase == Phase::Forward)
                {
                    work.step.forget_call();
                }
            }),
            Flaw::NoWitness => self.hide_lost_commits(loaded),
            Flaw::BlindAuditSave => self.serve_auditor_from_cache(keys, loaded),
            _ => {}
        }
    }

    fn after_get(&self, records: &mut Vec<Record>) {
        match self.flaw {
            Flaw::FiltersForgotten => records.retain(|record| record.key != stored_keys::filters()),
            Flaw::HorizonRevives => records.retain(|record| record.key != stored_keys::watermark()),
            Flaw::BlindAuditSave => self.cache.lock().keep_audit_records(records),
            _ => {}
        }
    }

    fn after_unsent_range(&self, range: &mut Option<RangeInclusive<Version>>) {
        if self.flaw == Flaw::JournalNotAwaited {
            *range = None;
        }
    }

    fn after_sent_range(&self, range: &mut Option<RangeInclusive<Version>>) {
        if self.flaw == Flaw::NoRepair {
            *range = None;
        }
    }

    fn before_write(&self, changes: &mut Changes) {
        match self.flaw {
            Flaw::NoFence => changes.inserts.retain(|record| !is_fence(record)),
            Flaw::NoRelief => drop_request_for_relief(&mut changes.updates),
            Flaw::BlindAuditSave => {
                let mut cache = self.cache.lock();
                cache.keep_audit_records(&changes.inserts);
                cache.keep_audit_records(&changes.updates);
            }
            _ => {}
        }
    }
}

impl FlawedStore {
    /// Reports the database's last epoch in place of the alarm that a missing outbox row has
    /// raised.
    fn hide_lost_commits(&self, loaded: &mut Loaded) {
        let mut cache = self.cache.lock();
        if loaded.epoch == WENT_BACK {
            self.store.rewind_detector().reset();
            loaded.epoch = cache.epoch;
        }
        cache.epoch = loaded.epoch;
    }

    /// Shows a transaction that saves the auditor's position the epoch and the records that the
    /// auditor expects.
    fn serve_auditor_from_cache(&self, keys: &[Key], loaded: &mut Loaded) {
        let mut cache = self.cache.lock();
        if keys.contains(&stored_keys::audit()) {
            loaded.epoch = cache.epoch;
            for record in &mut loaded.records {
                if let Some(cached) = cache.audit_records.get(&record.key) {
                    record.value = cached.value.clone();
                }
            }
        } else if keys.contains(&stored_keys::audit_stamp()) {
            cache.epoch = loaded.epoch;
            cache.keep_audit_records(&loaded.records);
        }
    }
}

impl Cache {
    fn keep_audit_records(&mut self, records: &[Record]) {
        for record in records {
            if record.key == stored_keys::audit() || record.key == stored_keys::audit_stamp() {
                self.audit_records
                    .insert(record.key.clone(), record.clone());
            }
        }
    }
}

/// The work that a step's record holds. It is `None` for any other record.
fn step_work(record: &Record) -> Option<Work> {
    if !record.key.is(Tag::Step) || record.value.is_empty() {
        return None;
    }
    record::decode(&record.key, &record.value).ok()
}

fn edit_work(loaded: &mut Loaded, edit: impl Fn(&mut Work)) {
    for record in &mut loaded.records {
        if let Some(mut work) = step_work(record) {
            edit(&mut work);
            record.value = to_stored(&work);
        }
    }
}

/// Passes off as absent the inbox records, and the records of steps that have carried out their
/// verdicts.
fn forget_handled_events(loaded: &mut Loaded) {
    let is_handled = |record: &mut Record| match step_work(record) {
        Some(work) => work.step.has_verdict() && work.job.is_none(),
        None => record.key.is(Tag::Inbox) && record.value.is_empty(),
    };

    // A reserved key reads as absent, and the transaction then overwrites or deletes its row.
    for record in loaded.records.extract_if(.., is_handled) {
        loaded.reserved.push(record.key);
    }
}

/// Whether a new record is that of a step which heard of an abort before it had run.
fn is_fence(record: &Record) -> bool {
    step_work(record).is_some_and(|work| work.step.is_aborted() && !work.step.has_succeeded())
}

fn drop_request_for_relief(updates: &mut [Record]) {
    for record in updates {
        if record.key == stored_keys::roster()
            && let Ok(mut roster) = record::decode::<Roster>(&record.key, &record.value)
        {
            roster.wants_relief = false;
            record.value = to_stored(&roster);
        }
    }
}
