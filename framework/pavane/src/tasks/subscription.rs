//! A service's durable consumer on the event stream, and the filters that it needs.
//!
//! A saga keeps the plan that it started with, so the consumer keeps the filters of every build that has run. NATS may
//! lose the consumer, so the store holds them too.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::bus::{ConsumerState, Message, Start, Stream, Subscription};
use crate::record::key::{Key, Tag};
use crate::shared::Shared;

/// The subjects that any build of the service has subscribed to.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredFilters(pub BTreeSet<String>);

impl StoredFilters {
    pub fn key() -> Key {
        Key::new(Tag::Meta, &[b"filters"])
    }
}

/// The subscription with this build's filters.
///
/// Only a new service's consumer starts at the beginning. One that is made again starts at the end. The auditor gives
/// it the stored filters, and reads what lies between, from where the store says that it had got to.
pub(crate) fn of(shared: &Shared, is_new: bool) -> Subscription {
    let filters = shared.service.registry.filters(&shared.service.name);
    let filters = filters
        .iter()
        .map(|name| Message::subject_of(&shared.service.config.namespace, name))
        .collect();
    let start = if is_new {
        Start::Sequence(1)
    } else {
        Start::New
    };
    Subscription {
        stream: Stream::Events,
        name: shared.service.name.to_string(),
        filters,
        start,
    }
}

/// The subscription with the filters of every build.
pub(crate) async fn with_stored_filters(shared: &Shared) -> Result<Subscription, Error> {
    let mut subscription = of(shared, false);
    if !shared.service.is_passive {
        let stored: StoredFilters = shared
            .database
            .read(&StoredFilters::key())
            .await?
            .unwrap_or_default();
        subscription.filters.extend(stored.0);
    }
    Ok(subscription)
}

/// Stores the filters that only the consumer has. Release 0.1.0 kept them nowhere else.
pub(crate) async fn store_filters(
    shared: &Shared,
    known: &Subscription,
    consumer: &ConsumerState,
) -> Result<(), Error> {
    if !consumer.filters.is_subset(&known.filters) {
        let add =
            |stored: &mut StoredFilters, _, _| stored.0.extend(consumer.filters.iter().cloned());
        shared.database.edit(&StoredFilters::key(), add).await?;
    }
    Ok(())
}
