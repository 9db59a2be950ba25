//! Records when each handler was first seen and what it subscribes to, and keeps the service's manifest in the stream.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use pavane_protocol::{Manifest, Name, Notice, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::handler::definition::Serves;
use crate::record::key::{Key, Tag};
use crate::shared::Shared;
use crate::tasks::audit::foreign::{self, Progress};
use crate::tasks::subscription::{self, StoredFilters};
use crate::turn::Turn;

#[derive(Default, Serialize, Deserialize)]
struct Declared {
    since: BTreeMap<Name, Timestamp>,
    /// The build whose manifest was last published, and when.
    announced: (u64, Timestamp),
}

/// Returns whether the service is new. `is_start` is false for the repeats that outlast the stream's retention.
pub(crate) async fn declare(shared: &Arc<Shared>, is_start: bool) -> Result<bool, Error> {
    let key = Key::new(Tag::Meta, &[b"handlers"]);
    let mut session = shared.database.store.session().await?;
    let mut turn = Turn::new(shared, session.begin().await?);
    let mut keys = vec![key.clone(), StoredFilters::key()];
    keys.extend(shared.service.foreign.iter().map(Progress::key));
    turn.load(keys).await?;
    let (now, declared) = (turn.now(), turn.records.get::<Declared>(&key)?);
    let is_new = declared.is_none();
    let mut declared = declared.unwrap_or_default();

    // A new service reads the stream from its start, and so does a new step, which runs only where a plan names it.
    // A reaction that is added later must not fire for all of history.
    for handler in shared.service.registry.handlers.values() {
        let reads_history = match &handler.spec.serves {
            Serves::Step { .. } => true,
            Serves::Event(event) => {
                is_new
                    || shared
                        .service
                        .foreign
                        .iter()
                        .any(|foreign| foreign.event.name == event.name)
            }
            _ => is_new,
        };
        declared
            .since
            .entry(handler.name.clone())
            .or_insert(if reads_history {
                Timestamp::default()
            } else {
                now
            });
    }
    for foreign in &shared.service.foreign {
        if let Entry::Vacant(since) = declared.since.entry(foreign.name()) {
            since.insert(now);
            turn.records.put(
                &Progress::key(foreign),
                &Progress::new(shared, foreign),
                None,
            );
        }
    }
    let mut filters: StoredFilters = turn.records.get(&StoredFilters::key())?.unwrap_or_default();
    filters.0.extend(subscription::of(shared, is_new).filters);
    turn.records.put(&StoredFilters::key(), &filters, None);

    let (build, at) = declared.announced;
    if (is_start && build != shared.service.build)
        || now.since(at) >= shared.service.config.outbox_retention / 2
    {
        declared.announced = (shared.service.build, now);
        turn.notify(
            &Default::default(),
            &Notice::Manifest(fitting(
                shared.service.registry.manifest(),
                shared.bus.max_payload() / 2,
            )),
        );
    }
    turn.records.put(&key, &declared, None);
    let (tx, after_commit) = turn.write().await?;
    tx.commit().await?;
    shared.history.set_first_seen(declared.since);
    shared.follow_up(after_commit).await;
    drop(session);
    if is_start {
        for each in &shared.service.foreign {
            foreign::prepare(shared, each).await?;
        }
    }
    Ok(is_new)
}

/// Leaves the schemas out of a manifest that would be too large with them.
fn fitting(mut manifest: Manifest, bytes: usize) -> Manifest {
    if serde_json::to_vec(&manifest).is_ok_and(|json| json.len() > bytes) {
        manifest
            .events
            .iter_mut()
            .for_each(|event| event.schema = None);
    }
    manifest
}

pub(crate) async fn repeat(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(
            (shared.service.config.outbox_retention / 8).max(std::time::Duration::from_secs(1)),
        )
        .await;
        if let Err(error) = declare(&shared, false).await {
            tracing::warn!(service = %shared.service.name, %error, "the manifest was not published again");
        }
    }
}
