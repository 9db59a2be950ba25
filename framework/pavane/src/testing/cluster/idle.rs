//! Tells whether the services have anything to do now. The clock may jump only while they have not.

use std::time::Duration;

use pavane_protocol::{Name, Timestamp};

use super::{Cluster, Replica};
use crate::record::ViewState;
use crate::store::StoreError;
use crate::tasks::audit::Repair;
use crate::testing::broker::Broker;

/// What is going on, so that the cluster is not idle.
#[derive(Debug, thiserror::Error)]
pub(in crate::testing) enum Busy {
    #[error("`{service}` {activity}")]
    Service { service: Name, activity: Activity },
    #[error("the consumer `{0}` has events that are not acknowledged")]
    Consumer(String),
    #[error("events are still being published")]
    Publishing,
}

/// What keeps one service busy.
#[derive(Debug, thiserror::Error)]
pub(in crate::testing) enum Activity {
    #[error("has a replica that is not ready")]
    Starting,
    #[error("is handling events, or waits for an outside call to return")]
    Working,
    #[error("has a timer, retry or deadline that is due")]
    Due,
    #[error("has events to publish")]
    Publishing,
    #[error("is repairing the event stream")]
    Repairing,
    #[error("has a view that is behind: `{0}`")]
    ViewBehind(String),
    #[error("cannot read its store: {0}")]
    Store(#[from] StoreError),
}

impl Cluster {
    /// If nothing is going on: how long it is until something falls due.
    pub async fn idle_time(&self) -> Result<Duration, Busy> {
        let events_before = self.broker.state.lock().history.len();

        let mut idle_time = Duration::MAX;
        for service in self.running_services() {
            let busy = |activity| Busy::Service {
                service: service.name.clone(),
                activity,
            };
            if !service.are_all_replicas_ready() {
                return Err(busy(Activity::Starting));
            }
            let replicas = service.ready_replicas();
            if replicas.iter().any(Replica::has_work_in_flight) {
                return Err(busy(Activity::Working));
            }

            let replica = &replicas[0];
            match replica.unless_killed(self.idle_time_of(replica)).await {
                Some(Ok(time)) => idle_time = idle_time.min(time),
                Some(Err(activity)) => return Err(busy(activity)),
                None => return Err(busy(Activity::Starting)),
            }
        }

        let stopped = self.stopped_service_names();
        if let Some(consumer) = self.broker.consumer_with_backlog(&stopped) {
            return Err(Busy::Consumer(consumer));
        }
        // A service that was looked at early may have been given work since.
        if self.broker.state.lock().history.len() != events_before {
            return Err(Busy::Publishing);
        }
        Ok(idle_time)
    }

    /// Asks the replica's store what the service has left to do.
    async fn idle_time_of(&self, replica: &Replica) -> Result<Duration, Activity> {
        let mut session = replica.store().session().await?;
        let schedule = session.due(1).await?;
        let next_due = match schedule.records.first() {
            Some(record) => record.due,
            None => Timestamp::MAX,
        };
        if next_due <= schedule.now {
            return Err(Activity::Due);
        }
        if session.unsent_range().await?.is_some() {
            return Err(Activity::Publishing);
        }
        drop(session);

        if let Some(Some(_)) = replica.database().read(&Repair::key()).await? {
            return Err(Activity::Repairing);
        }
        for view in replica.registry().views.values() {
            let state = replica
                .database()
                .read(&ViewState::key(&view.stored_name))
                .await?;
            if !self.is_view_current(state, &view.filters(Broker::NAMESPACE)) {
                return Err(Activity::ViewBehind(view.stored_name.to_string()));
            }
        }
        Ok(next_due.since(schedule.now))
    }

    /// Whether a view is live, is not being rebuilt, and has taken every event that it wants.
    fn is_view_current(&self, state: Option<ViewState>, filters: &[String]) -> bool {
        let Some(ViewState {
            live: Some(live),
            building: None,
            ..
        }) = state
        else {
            return false;
        };
        match self.broker.state.lock().stream(Broker::EVENTS) {
            Ok(stream) => stream.matching(live.position, filters).next().is_none(),
            Err(_) => false,
        }
    }
}
