//! Asks a service for what only its store knows.

use pavane_protocol::{EventId, RunId, SagaReport, StepReport, check_token};
use serde::de::DeserializeOwned;

use super::Operator;
use crate::bus::Reply;
use crate::tasks::inquiry::{PAGE, Page, ParkedWork, Question, Response, Unanswered};
use crate::tasks::peers;

/// The quickest replica's answer counts, and during an upgrade that may be one which does not know the question.
const TRIES: usize = 3;

impl Operator {
    /// A page of the service's parked work, oldest first.
    pub async fn parked(
        &self,
        service: &str,
        after: Option<EventId>,
    ) -> Result<Page<ParkedWork, EventId>, Unanswered> {
        self.ask(service, &Question::Parked { after }).await
    }

    /// A page of the unsettled sagas that the service owns, oldest first. Those of the last ten seconds are left out.
    pub async fn open_sagas(
        &self,
        owner: &str,
        after: Option<RunId>,
    ) -> Result<Page<SagaReport, RunId>, Unanswered> {
        self.ask(owner, &Question::OpenSagas { after }).await
    }

    /// The latest run of a saga, unless its owner has forgotten it or never knew it.
    pub async fn saga(
        &self,
        owner: &str,
        kind: &str,
        id: &str,
    ) -> Result<Option<SagaReport>, Unanswered> {
        let page: Page<SagaReport, ()> = self
            .ask(
                owner,
                &Question::Saga {
                    kind: kind.into(),
                    id: id.into(),
                },
            )
            .await?;
        Ok(page.items.into_iter().next())
    }

    /// How far one of the service's steps has got, in those of the runs that it has heard of.
    pub async fn steps(
        &self,
        service: &str,
        kind: &str,
        step: &str,
        runs: &[RunId],
    ) -> Result<Vec<StepReport>, Unanswered> {
        let mut reports = Vec::new();
        for runs in runs.chunks(PAGE) {
            let question = Question::Steps {
                kind: kind.into(),
                step: step.into(),
                runs: runs.into(),
            };
            reports.extend(self.ask::<StepReport, ()>(service, &question).await?.items);
        }
        Ok(reports)
    }

    async fn ask<T: DeserializeOwned, C: DeserializeOwned>(
        &self,
        service: &str,
        question: &Question,
    ) -> Result<Page<T, C>, Unanswered> {
        let failed = |error: &dyn std::fmt::Display| Unanswered::Failed(error.to_string());
        check_token(service).map_err(|error| failed(&error))?;
        let question =
            bytes::Bytes::from(serde_json::to_vec(question).map_err(|error| failed(&error))?);
        let mut problem = Unanswered::NotRunning;
        for _ in 0..TRIES {
            problem = match self
                .bus
                .ask_service(service, question.clone())
                .await
                .map_err(|error| failed(&error))?
            {
                Reply::Nobody => return Err(Unanswered::NotRunning),
                Reply::Silence => Unanswered::Failed("no replica answers in time".into()),
                Reply::Answer(answer) => match serde_json::from_slice::<Response<T, C>>(&answer) {
                    Ok(Response { page: Ok(page) }) => return Ok(page),
                    Ok(Response { page: Err(reason) }) => Unanswered::Failed(reason),
                    Err(_) => peers::read_vitals(&answer)
                        .map_or_else(|error| failed(&error), |_| Unanswered::OldRelease),
                },
            };
        }
        Err(problem)
    }
}
