//! Reads how far behind a service is, for tools, for metrics and for replicas that are starting.

use std::sync::Arc;

use pavane_protocol::{Name, Timestamp};

use super::election::Roster;
use crate::Error;
use crate::bus::{Bus, ConsumerState, Subscription};
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::model::vitals::Vitals;
use crate::record::key::{Key, Tag};
use crate::record::{self, OpenSaga};

/// Counting stops here, to keep a reading cheap.
const MAX_PARKED_COUNTED: usize = 10_000;

pub(crate) struct VitalsReader {
    pub replica: Name,
    /// The service's subscription to the event stream. A passive service has none.
    pub subscription: Option<Subscription>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub lifecycle: Arc<Lifecycle>,
}

impl VitalsReader {
    pub async fn read(&self) -> Result<Vitals, Error> {
        let roster = Roster::read(&self.database).await?;

        let mut session = self.database.read_session().await?;
        let now = session.now().await?;
        let oldest_unsent_row = session.unsent_range().await?.map(|rows| *rows.start());
        let open = Key::all(Tag::Open);
        let oldest_saga = match session.scan(&open, &open.prefix_end(), 1).await?.first() {
            Some(found) => Some(record::decode::<OpenSaga>(&found.key, &found.value)?.started_at),
            None => None,
        };
        let parked = Key::all(Tag::Parked);
        let parked = session
            .scan(&parked, &parked.prefix_end(), MAX_PARKED_COUNTED)
            .await?
            .len();
        drop(session);

        let consumer = self.read_consumer().await;
        let mut stalls = self.lifecycle.stalls.of_peers();
        for problem in self.lifecycle.stalls.own() {
            stalls.push((self.replica.clone(), problem));
        }
        let age = |time: Option<Timestamp>| time.map_or(0.0, |time| now.since(time).as_secs_f64());
        Ok(Vitals {
            replicas: roster
                .replicas
                .into_iter()
                .map(|member| member.id)
                .collect(),
            leader: roster.leader,
            ready: self.database.verification.is_verified(),
            lag: consumer.map(|consumer| consumer.backlog),
            outbox_age: age(oldest_unsent_row.map(|row| row.time())),
            oldest_saga_age: age(oldest_saga),
            parked,
            stalls,
        })
    }

    async fn read_consumer(&self) -> Option<ConsumerState> {
        let subscription = self.subscription.as_ref()?;
        // Asking creates a missing consumer, and only the start knows where a new one has to begin.
        if !self.lifecycle.has_started() || !self.bus.is_connected() {
            return None;
        }
        self.bus.subscribe(subscription).await.ok()
    }
}
