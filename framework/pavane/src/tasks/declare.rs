//! Records the service's handlers and filters in its store, and keeps its manifest in the stream.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Manifest, Name, Notice, Timestamp};
use serde::{Deserialize, Serialize};

use super::audit::foreign::Progress;
use super::dispatch::Dispatcher;
use crate::Error;
use crate::bus::Bus;
use crate::definition::ServiceDefinition;
use crate::handler::definition::Serves;
use crate::handler::registered::Handler;
use crate::handles::history::History;
use crate::handles::subscriptions::{StoredFilters, Subscriptions};
use crate::record::RecordKey;
use crate::store::Store;
use crate::turn::{Turn, TurnFactory, TurnOptions};

/// What the builds of a service have declared so far. Its layout is frozen.
#[derive(Default, Serialize, Deserialize)]
struct Declarations {
    /// The time from which each handler and each foreign subscription takes events.
    first_seen: BTreeMap<Name, Timestamp>,
    /// The build whose manifest was published last, and when.
    manifest_build: u64,
    manifest_time: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServiceAge {
    /// Nothing had been declared in its store before.
    New,
    Existing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Start,
    /// The manifest may have to be published again, before the stream drops it.
    Refresh,
}

pub(crate) struct Declarer {
    pub service: Arc<ServiceDefinition>,
    pub store: Arc<dyn Store>,
    pub bus: Arc<dyn Bus>,
    pub factory: Arc<TurnFactory>,
    pub dispatcher: Arc<Dispatcher>,
    pub history: Arc<History>,
    pub subscriptions: Arc<Subscriptions>,
}

impl Declarer {
    pub async fn refresh_for_ever(self) {
        let period = (self.service.config.outbox_retention / 8).max(Duration::from_secs(1));
        loop {
            tokio::time::sleep(period).await;
            if let Err(error) = self.declare(Occasion::Refresh).await {
                tracing::warn!(
                    service = %self.service.name,
                    %error,
                    "the manifest was not published again"
                );
            }
        }
    }

    pub async fn declare(&self, occasion: Occasion) -> Result<ServiceAge, Error> {
        let key = RecordKey::<Declarations>::meta("handlers");
        let filters_key = StoredFilters::key();
        let mut keys = vec![key.untyped(), filters_key.untyped()];
        for foreign in &self.service.foreign {
            keys.push(Progress::key(foreign).untyped());
        }
        let mut session = self.store.session().await?;
        let mut turn = self
            .factory
            .begin(session.begin().await?, TurnOptions::default());
        turn.load(keys).await?;

        let stored = turn.records().get(&key)?;
        let age = if stored.is_some() {
            ServiceAge::Existing
        } else {
            ServiceAge::New
        };
        let mut declarations = stored.unwrap_or_default();
        self.add_handlers(&mut turn, &mut declarations, age);

        let mut filters = turn.records().get(&filters_key)?.unwrap_or_default();
        filters.0.extend(self.subscriptions.events().filters);
        turn.records().put(&filters_key, &filters, None);

        let is_new_build =
            occasion == Occasion::Start && declarations.manifest_build != self.service.build;
        let manifest_age = turn.now().since(declarations.manifest_time);
        if is_new_build || manifest_age >= self.service.config.outbox_retention / 2 {
            declarations.manifest_build = self.service.build;
            declarations.manifest_time = turn.now();
            turn.publish_notice(&Notice::Manifest(self.manifest()));
        }
        turn.records().put(&key, &declarations, None);

        let (tx, after_commit) = turn.write().await?;
        tx.commit().await?;
        self.history.set_first_seen(declarations.first_seen);
        self.dispatcher.dispatch(after_commit).await;
        Ok(age)
    }

    /// Adds the handlers and foreign subscriptions that no build has had before.
    fn add_handlers(&self, turn: &mut Turn<'_>, declarations: &mut Declarations, age: ServiceAge) {
        let now = turn.now();
        for handler in self.service.registry.handlers.values() {
            let from = if self.takes_past_events(handler, age) {
                Timestamp::default()
            } else {
                now
            };
            declarations
                .first_seen
                .entry(handler.name.clone())
                .or_insert(from);
        }
        for foreign in &self.service.foreign {
            if let Entry::Vacant(entry) = declarations.first_seen.entry(foreign.name()) {
                entry.insert(now);
                let progress = Progress::new(&self.service.registry, foreign);
                turn.records().put(&Progress::key(foreign), &progress, None);
            }
        }
    }

    /// A new service reads the stream from its start. But a reaction or guest that is added later
    /// must not fire for all of history.
    fn takes_past_events(&self, handler: &Handler, age: ServiceAge) -> bool {
        if age == ServiceAge::New {
            return true;
        }
        match &handler.spec.serves {
            // A step runs only in the sagas whose plans name it.
            Serves::Step { .. } => true,
            // A foreign subscription says for itself where it begins.
            Serves::Event(event) => self
                .service
                .foreign
                .iter()
                .any(|foreign| foreign.event.name == event.name),
            Serves::Guest(..) | Serves::Timer(_) => false,
        }
    }

    /// The manifest, without its schemas if it would be too large with them.
    fn manifest(&self) -> Manifest {
        let mut manifest = self.service.registry.manifest();
        let max_bytes = self.bus.max_payload() / 2;
        if serde_json::to_vec(&manifest).is_ok_and(|json| json.len() > max_bytes) {
            for event in &mut manifest.events {
                event.schema = None;
            }
        }
        manifest
    }
}
