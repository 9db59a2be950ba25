//! Finds the sagas that have not settled, in the stream and in their owners' stores.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use pavane::ReadFrom;
use pavane::admin::{Operator, Unanswered};
use pavane::protocol::{Name, RunId, Timestamp, TrackedSaga};
use pavane_tracker::flows::{self, Manifests};
use pavane_tracker::stores::Stores;

use crate::stream::{ALL_EVENTS, Messages};

pub struct InFlight {
    pub sagas: BTreeMap<RunId, TrackedSaga>,
    /// The kinds that may also have older sagas, each with why its owner has not listed those.
    pub unlisted_kinds: BTreeMap<Name, String>,
}

impl InFlight {
    /// Reads the stream, and asks each owner for the sagas that are older than that.
    pub async fn find(operator: &Operator, running: &Manifests) -> Result<Self> {
        let mut found = Self {
            sagas: unsettled_in_stream(operator).await?,
            unlisted_kinds: BTreeMap::new(),
        };

        // The extent is read after the stream, so that what expired in the meantime is asked for.
        let extent = operator.extent().await?;
        let has_expired_events = extent.first > 1;
        let stores = Stores {
            operator,
            manifests: running,
            stream_start: extent.reaches_back_to,
        };
        for (owner, kinds) in kinds_by_owner(running) {
            if let Err(problem) = found.add_older(&stores, owner).await
                && has_expired_events
            {
                for kind in kinds {
                    let why = format!("{owner} cannot be asked ({problem})");
                    found.unlisted_kinds.insert(kind, why);
                }
            }
        }
        Ok(found)
    }

    async fn add_older(&mut self, stores: &Stores<'_>, owner: &Name) -> Result<(), Unanswered> {
        let mut cursor = None;
        loop {
            let page = match stores.open_sagas(owner, cursor).await {
                Ok(page) => page,
                Err(Unanswered::OldRelease) if has_none_older(stores, owner).await => return Ok(()),
                Err(problem) => return Err(problem),
            };
            for saga in page.items {
                let known = self.sagas.remove(&saga.run());
                self.sagas.insert(saga.run(), saga.merged_with(known));
            }
            cursor = page.next;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }
}

async fn unsettled_in_stream(operator: &Operator) -> Result<BTreeMap<RunId, TrackedSaga>> {
    let mut unsettled = BTreeMap::new();
    // Events may follow a saga's settling, and must not bring it back.
    let mut settled = BTreeSet::new();

    let mut messages = Messages::read(operator, ReadFrom::Beginning, ALL_EVENTS).await?;
    while let Some(message) = messages.next().await? {
        let Ok(event) = message.event() else { continue };
        let Some(saga) = &event.saga else { continue };
        if settled.contains(&saga.run) {
            continue;
        }

        let track = unsettled
            .entry(saga.run)
            .or_insert_with(|| TrackedSaga::new(saga.clone()));
        track.fold(&event);
        if track.settled_at.is_some() {
            unsettled.remove(&saga.run);
            settled.insert(saga.run);
        }
    }
    Ok(unsettled)
}

fn kinds_by_owner(manifests: &Manifests) -> BTreeMap<&Name, Vec<Name>> {
    let mut kinds = BTreeMap::<&Name, Vec<Name>>::new();
    for (kind, owner) in flows::owners(manifests) {
        kinds.entry(owner).or_default().push(kind);
    }
    kinds
}

/// Whether the owner's vitals show that it has no unsettled saga that is older than the stream.
async fn has_none_older(stores: &Stores<'_>, owner: &str) -> bool {
    let Ok(Some(vitals)) = stores.operator.vitals(owner).await else {
        return false;
    };
    let Ok(age) = Duration::try_from_secs_f64(vitals.oldest_saga_age) else {
        return false;
    };
    age.is_zero() || Timestamp::from(SystemTime::now()) - age >= stores.stream_start
}
