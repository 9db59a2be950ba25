//! Puts sagas together from the services' stores, for when the stream has dropped their events.

use std::collections::BTreeMap;

use pavane::admin::{Operator, Unanswered};
use pavane::protocol::{Manifest, Name, RunId, SagaReport, StepReport, Timestamp, TrackedSaga};

use crate::picture::server;

/// What the stores hold of one run.
#[derive(Clone)]
pub struct Recalled {
    owner: Name,
    saga: SagaReport,
    /// With the service that reported each.
    steps: Vec<(Name, StepReport)>,
}

impl Recalled {
    /// Which run it is.
    pub fn run(&self) -> RunId {
        self.saga.saga.run
    }

    /// Adds it to what the run's events have told, if they have told anything.
    pub fn merged_with(&self, known: Option<TrackedSaga>) -> TrackedSaga {
        let mut track = known.unwrap_or_else(|| TrackedSaga::new(self.saga.saga.clone()));
        track.merge_owner_report(&self.owner, &self.saga);
        for (service, step) in &self.steps {
            track.merge_step_report(service, step);
        }
        track
    }
}

/// Asks the services about sagas that were started before the stream's first event.
pub struct Stores<'a> {
    /// The connection to ask over.
    pub operator: &'a Operator,
    /// They tell which service to ask about each step.
    pub manifests: &'a BTreeMap<Name, Manifest>,
    /// The stream has all the events of a saga that started at this time or later.
    pub before: Timestamp,
}

impl Stores<'_> {
    /// A page of a service's unsettled sagas, and the cursor of the next.
    pub async fn open_sagas(
        &self,
        owner: &Name,
        after: Option<RunId>,
    ) -> Result<(Vec<Recalled>, Option<RunId>), Unanswered> {
        let mut page = self.operator.open_sagas(owner, after).await?;
        // The oldest come first, so there is no need to read past the first that the stream has.
        let next = page.next.filter(|_| {
            page.items
                .last()
                .is_none_or(|last| last.started < self.before)
        });
        page.items.retain(|saga| saga.started < self.before);
        Ok((self.with_steps(owner, page.items).await, next))
    }

    /// The latest run of a saga.
    pub async fn saga(
        &self,
        owner: &Name,
        kind: &str,
        id: &str,
    ) -> Result<Option<Recalled>, Unanswered> {
        let saga = self
            .operator
            .saga(owner, kind, id)
            .await?
            .filter(|saga| saga.started < self.before);
        Ok(self.with_steps(owner, Vec::from_iter(saga)).await.pop())
    }

    /// The steps of a service that does not answer stay as the other steps imply, or as the events last showed them.
    async fn with_steps(&self, owner: &Name, sagas: Vec<SagaReport>) -> Vec<Recalled> {
        let mut runs_by_step = BTreeMap::<(&Name, &Name), Vec<RunId>>::new();
        for SagaReport { saga, .. } in &sagas {
            for step in saga.plan.steps() {
                runs_by_step
                    .entry((&saga.kind, &step.name))
                    .or_default()
                    .push(saga.run);
            }
        }
        let mut steps = BTreeMap::<RunId, Vec<(Name, StepReport)>>::new();
        let mut silent = Vec::new();
        for ((kind, step), runs) in runs_by_step {
            let Some(service) =
                server(self.manifests, kind, step).filter(|service| !silent.contains(service))
            else {
                continue;
            };
            match self.operator.steps(service, kind, step, &runs).await {
                Ok(reports) => {
                    for report in reports {
                        steps
                            .entry(report.run)
                            .or_default()
                            .push((service.clone(), report));
                    }
                }
                Err(_) => silent.push(service),
            }
        }
        let recalled = |saga: SagaReport| {
            let steps = steps.remove(&saga.saga.run).unwrap_or_default();
            Recalled {
                owner: owner.clone(),
                saga,
                steps,
            }
        };
        sagas.into_iter().map(recalled).collect()
    }
}
