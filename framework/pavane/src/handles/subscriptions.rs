//! Describes a service's durable consumers: one on the event stream, and one for each foreign
//! stream.
//!
//! A saga keeps the plan that it started with, so the consumer on the event stream keeps the
//! filters of every build that has run. NATS may lose the consumer, so the store holds those
//! filters too.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::database::Database;
use super::history::History;
use crate::Error;
use crate::bus::{ConsumerState, Message, Start, Stream, Subscription};
use crate::definition::ServiceDefinition;
use crate::foreign::Foreign;
use crate::record::RecordKey;
use crate::turn::Provenance;

/// The subjects that any build of the service has subscribed to.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredFilters(pub BTreeSet<String>);

impl StoredFilters {
    pub fn key() -> RecordKey<Self> {
        RecordKey::meta("filters")
    }
}

pub(crate) struct Subscriptions {
    pub service: Arc<ServiceDefinition>,
    pub database: Arc<Database>,
    pub history: Arc<History>,
}

impl Subscriptions {
    /// The subscription to the event stream, with this build's filters.
    ///
    /// If its consumer has to be made again, that starts at the end of the stream. The auditor then
    /// gives it the stored filters, and reads what it has missed.
    pub fn events(&self) -> Subscription {
        let service = &self.service;
        let names = service.registry.filters(&service.name);
        let subjects = names
            .iter()
            .map(|name| Message::subject_of(&service.config.namespace, name));
        Subscription {
            stream: Stream::Events,
            name: service.name.to_string(),
            filters: subjects.collect(),
            start: Start::New,
        }
    }

    /// As [`Self::events`], with the filters of every build.
    pub async fn events_of_every_build(&self) -> Result<Subscription, Error> {
        let mut subscription = self.events();
        if !self.service.is_passive
            && let Some(stored) = self.database.read(&StoredFilters::key()).await?
        {
            subscription.filters.extend(stored.0);
        }
        Ok(subscription)
    }

    /// Stores the filters that only the consumer has. Release 0.1.0 kept them nowhere else.
    pub async fn store_filters(
        &self,
        known: &Subscription,
        consumer: &ConsumerState,
    ) -> Result<(), Error> {
        if !consumer.filters.is_subset(&known.filters) {
            let add = |stored: &mut StoredFilters, _, _| {
                stored.0.extend(consumer.filters.iter().cloned())
            };
            self.database.edit(&StoredFilters::key(), add).await?;
        }
        Ok(())
    }

    /// The subscription to a foreign stream.
    pub fn foreign(&self, foreign: &Foreign) -> Subscription {
        self.foreign_from(foreign, foreign.is_position_stored())
    }

    /// Once the store has a position, a consumer that is made again starts at the end, and the
    /// auditor reads what lies between. Starting over would bring back messages that are too old to
    /// tell from duplicates.
    pub fn foreign_from(&self, foreign: &Foreign, is_position_stored: bool) -> Subscription {
        let start = if is_position_stored {
            Start::New
        } else {
            self.foreign_start(foreign)
        };
        foreign.subscription(&self.service.config.namespace, &self.service.name, start)
    }

    /// Where the reading of a foreign stream begins, the first time.
    pub fn foreign_start(&self, foreign: &Foreign) -> Start {
        foreign.start(self.history.first_seen(&foreign.name()))
    }

    /// Until a foreign subscription is as old as the horizon, nothing that it handled can have been
    /// forgotten. So its messages are trusted, however old they are.
    pub fn foreign_provenance(&self, foreign: &Foreign, otherwise: Provenance) -> Provenance {
        let is_young =
            self.history.first_seen(&foreign.name()) > self.history.watermarks().effective;
        if is_young && otherwise != Provenance::Suspect {
            Provenance::Trusted
        } else {
            otherwise
        }
    }
}
