//! Puts sagas together from the services' stores, for when the stream has dropped their events.

use std::collections::{BTreeMap, BTreeSet};

use pavane::admin::{Operator, Page, Unanswered};
use pavane::protocol::{Name, RunId, SagaReport, StepReport, Timestamp, TrackedSaga};

use crate::flows::{self, Manifests};

/// What the services' stores hold of one run.
#[derive(Clone)]
pub struct StoredSaga {
    owner: Name,
    report: SagaReport,
    /// Each with the service that reported it.
    steps: Vec<(Name, StepReport)>,
}

impl StoredSaga {
    /// Which run it is.
    pub fn run(&self) -> RunId {
        self.report.saga.run
    }

    /// Adds it to what the run's events have told, if they have told anything.
    pub fn merged_with(&self, known: Option<TrackedSaga>) -> TrackedSaga {
        let mut track = known.unwrap_or_else(|| TrackedSaga::new(self.report.saga.clone()));
        track.merge_owner_report(&self.owner, &self.report);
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
    pub manifests: &'a Manifests,
    /// The stream has all the events of a saga that started at this time or later, so such sagas
    /// are left out of every answer.
    pub stream_start: Timestamp,
}

impl Stores<'_> {
    /// A page of the unsettled sagas that a service owns, oldest first.
    pub async fn open_sagas(
        &self,
        owner: &Name,
        after: Option<RunId>,
    ) -> Result<Page<StoredSaga, RunId>, Unanswered> {
        let Page {
            items: mut reports,
            mut next,
        } = self.operator.open_sagas(owner, after).await?;
        // The oldest come first, so there is no need to read past the first that the stream has.
        if reports.last().is_some_and(|last| !self.is_old(last)) {
            next = None;
        }
        reports.retain(|report| self.is_old(report));

        let items = self.with_steps(owner, reports).await;
        Ok(Page { items, next })
    }

    /// The latest run of a saga.
    pub async fn saga(
        &self,
        owner: &Name,
        kind: &str,
        id: &str,
    ) -> Result<Option<StoredSaga>, Unanswered> {
        match self.operator.saga(owner, kind, id).await? {
            Some(report) if self.is_old(&report) => {
                Ok(self.with_steps(owner, vec![report]).await.pop())
            }
            _ => Ok(None),
        }
    }

    fn is_old(&self, report: &SagaReport) -> bool {
        report.started < self.stream_start
    }

    async fn with_steps(&self, owner: &Name, reports: Vec<SagaReport>) -> Vec<StoredSaga> {
        let mut steps_by_run = self.step_reports(&reports).await;
        reports
            .into_iter()
            .map(|report| StoredSaga {
                owner: owner.clone(),
                steps: steps_by_run.remove(&report.saga.run).unwrap_or_default(),
                report,
            })
            .collect()
    }

    /// Asks each step's service how far the step has got in these sagas.
    ///
    /// A service that does not answer is not asked again. Its steps stay as the other steps imply,
    /// or as the events last showed them.
    async fn step_reports(&self, sagas: &[SagaReport]) -> BTreeMap<RunId, Vec<(Name, StepReport)>> {
        let mut runs_by_step = BTreeMap::<(&Name, &Name), Vec<RunId>>::new();
        for SagaReport { saga, .. } in sagas {
            for step in saga.plan.steps() {
                let runs = runs_by_step.entry((&saga.kind, &step.name)).or_default();
                runs.push(saga.run);
            }
        }

        let mut steps_by_run = BTreeMap::<RunId, Vec<_>>::new();
        let mut silent_services = BTreeSet::new();
        for ((kind, step), runs) in runs_by_step {
            let Some(service) = flows::service_of_step(self.manifests, kind, step) else {
                continue;
            };
            if silent_services.contains(service) {
                continue;
            }
            let Ok(reports) = self.operator.steps(service, kind, step, &runs).await else {
                silent_services.insert(service);
                continue;
            };
            for report in reports {
                let steps = steps_by_run.entry(report.run).or_default();
                steps.push((service.clone(), report));
            }
        }
        steps_by_run
    }
}
