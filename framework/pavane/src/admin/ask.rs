//! Asks a running service how it is, and what its store holds.

use std::fmt::Display;

use bytes::Bytes;
use pavane_protocol::{EventId, RunId, SagaReport, StepReport, check_token};
use serde::de::DeserializeOwned;

use super::Operator;
use crate::bus::PeerReply;
use crate::model::error::Error;
use crate::model::inquiry::{PAGE_SIZE, Page, ParkedWork, Question, Response, Unanswered};
use crate::model::vitals::{Vitals, read_vitals};

/// How often a question is asked. The quickest replica's answer counts, and during an upgrade that
/// replica may not know the question.
const ATTEMPTS: usize = 3;

impl Operator {
    /// Asks a service how it is. `None` means that no replica answers.
    pub async fn vitals(&self, service: &str) -> Result<Option<Vitals>, Error> {
        check_token(service)?;
        match self.bus.ask_service(service, Bytes::new()).await? {
            PeerReply::Answer(answer) => Ok(Some(read_vitals(&answer)?)),
            PeerReply::Nobody | PeerReply::Silence => Ok(None),
        }
    }

    /// A page of the service's parked work, oldest first. `after` is the previous page's `next`.
    pub async fn parked(
        &self,
        service: &str,
        after: Option<EventId>,
    ) -> Result<Page<ParkedWork, EventId>, Unanswered> {
        self.ask(service, &Question::Parked { after }).await
    }

    /// A page of the unsettled sagas that the service owns, oldest first. Those that started in the
    /// last ten seconds are left out.
    pub async fn open_sagas(
        &self,
        owner: &str,
        after: Option<RunId>,
    ) -> Result<Page<SagaReport, RunId>, Unanswered> {
        self.ask(owner, &Question::OpenSagas { after }).await
    }

    /// The latest run of a saga. `None` means that its owner has forgotten it or never knew it.
    pub async fn saga(
        &self,
        owner: &str,
        kind: &str,
        id: &str,
    ) -> Result<Option<SagaReport>, Unanswered> {
        let question = Question::Saga {
            kind: kind.into(),
            id: id.into(),
        };
        let page: Page<SagaReport, ()> = self.ask(owner, &question).await?;
        Ok(page.items.into_iter().next())
    }

    /// How far one of the service's steps has got in each run. Runs that the service has not heard
    /// of are left out.
    pub async fn steps(
        &self,
        service: &str,
        kind: &str,
        step: &str,
        runs: &[RunId],
    ) -> Result<Vec<StepReport>, Unanswered> {
        let mut reports = Vec::new();
        for runs in runs.chunks(PAGE_SIZE) {
            let question = Question::Steps {
                kind: kind.into(),
                step: step.into(),
                runs: runs.into(),
            };
            let page: Page<StepReport, ()> = self.ask(service, &question).await?;
            reports.extend(page.items);
        }
        Ok(reports)
    }

    async fn ask<T: DeserializeOwned, C: DeserializeOwned>(
        &self,
        service: &str,
        question: &Question,
    ) -> Result<Page<T, C>, Unanswered> {
        check_token(service).map_err(failed)?;
        let question = Bytes::from(serde_json::to_vec(question).map_err(failed)?);

        let mut attempt = 1;
        loop {
            let reply = self.bus.ask_service(service, question.clone()).await;
            let result = match reply.map_err(failed)? {
                PeerReply::Nobody => return Err(Unanswered::NotRunning),
                PeerReply::Silence => Err(failed("no replica answers in time")),
                PeerReply::Answer(answer) => read_page(&answer),
            };
            if result.is_ok() || attempt == ATTEMPTS {
                return result;
            }
            attempt += 1;
        }
    }
}

fn read_page<T: DeserializeOwned, C: DeserializeOwned>(
    answer: &[u8],
) -> Result<Page<T, C>, Unanswered> {
    if let Ok(response) = serde_json::from_slice::<Response<T, C>>(answer) {
        return response.page.map_err(Unanswered::Failed);
    }
    // A replica of release 0.1 answers every question with its vitals.
    match read_vitals(answer) {
        Ok(_) => Err(Unanswered::OldRelease),
        Err(error) => Err(failed(error)),
    }
}

fn failed(reason: impl Display) -> Unanswered {
    Unanswered::Failed(reason.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(answer: &[u8]) -> Result<Vec<u8>, Unanswered> {
        read_page::<u8, ()>(answer).map(|page| page.items)
    }

    #[test]
    fn an_answer_is_a_page_or_a_reason() {
        let page = br#"{"page":{"Ok":{"items":[7],"next":null}}}"#;
        assert_eq!(read(page), Ok(vec![7]));
        assert_eq!(read(br#"{"page":{"Err":"busy"}}"#), Err(failed("busy")));
    }

    #[test]
    fn vitals_in_place_of_a_page_show_an_old_release() {
        let vitals = serde_json::to_vec(&Ok::<_, String>(Vitals::default())).unwrap();
        assert_eq!(read(&vitals), Err(Unanswered::OldRelease));
    }
}
