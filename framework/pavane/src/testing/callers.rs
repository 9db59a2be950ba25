//! Callers and operators who ask again through any crash. What they are told is kept, to be checked at the end.

use std::time::Duration;

use pavane_protocol::{
    Action, Cancellation, Envelope, EventId, Finish, Json, Notice, OperatorCommand, Payload,
    RawVerdict, Topic,
};
use tokio::time::{Instant, sleep};

use super::answers::{Answer, Told};
use super::broker::Broker;
use super::{Harness, Hazard};
use crate::bus::Message;
use crate::service::SagaClient;
use crate::turn::command::FinishStep;
use crate::{Error, Saga, Service, Step, Token, Verdict};
use pavane_events::dynamic::SagaDefinition;

impl Harness {
    /// Acts as a caller in a storm: it starts the saga, and tries again through any crash until it hears that it is settled.
    pub async fn insist<S: Saga>(&self, id: &str, request: &S::Request) -> Verdict<S> {
        let attempt = async |owner: &Service| {
            let saga = owner.start::<S>(id, request).await?;
            tokio::select! { biased;
                verdict = saga.settled() => verdict,
                never = self.poll_status(S::definition(), id) => match never {},
            }
        };
        let verdict = self
            .keep_asking(&S::definition().handler_name(0), attempt)
            .await;
        let verdict = verdict.unwrap_or_else(|error| panic!("{id} did not start: {error}"));
        self.note(S::KIND, id, Answer::Started);
        self.note(
            S::KIND,
            id,
            Answer::Verdict {
                is_committed: verdict.is_committed(),
            },
        );
        verdict
    }

    /// Cancels a saga, and asks again through any crash. A simulation checks that the answer stays true.
    pub async fn cancel<S: Saga>(&self, id: &str) -> Cancellation {
        let attempt = async |owner: &Service| self.ask_to_cancel(owner, S::definition(), id).await;
        let answer = self
            .keep_asking(&S::definition().handler_name(0), attempt)
            .await;
        answer.unwrap_or_else(|error| panic!("{id} was not cancelled: {error}"))
    }

    /// Gives a waiting step its result, and asks again through any crash. A simulation checks that the answer stays true.
    pub async fn finish<T: Step>(
        &self,
        _step: T,
        token: Token,
        result: Result<T::Output, T::Rejection>,
    ) -> Finish {
        let finishing = FinishStep::new::<T>(token, &result);
        let attempt = async |service: &Service| service.finish_step(finishing.clone()).await;
        let answer = self
            .keep_asking(&T::Saga::definition().handler_name(T::INDEX), attempt)
            .await;
        let answer =
            answer.unwrap_or_else(|error| panic!("the run {token} was not finished: {error}"));
        self.note(
            T::Saga::KIND,
            "",
            Answer::Finish {
                run: token,
                step: T::INDEX,
                is_success: result.is_ok(),
                answer,
            },
        );
        answer
    }

    /// Gives a service an operator's order, and returns what was done, or why nothing was.
    pub async fn order(&self, service: &str, action: Action) -> Result<String, String> {
        let order = self.new_order(service, action);
        loop {
            self.give_order(&order);
            self.quiet().await;
            let state = self.cluster.broker.state.lock();
            let answer =
                state
                    .history
                    .iter()
                    .rev()
                    .find_map(|event| match event.payload.body.parse() {
                        Ok(Notice::CommandAnswered {
                            command: id,
                            result,
                            ..
                        }) if id == order.id => Some(result),
                        _ => None,
                    });
            if let Some(answer) = answer {
                return answer;
            }
            // Nobody else puts back an order that the broker has lost.
            assert!(
                state.removed.contains_key(&order.id),
                "`{service}` did not answer"
            );
        }
    }

    pub(super) fn new_order(&self, service: &str, action: Action) -> Envelope {
        let body =
            Json::of(&OperatorCommand::new("the test", "to see", action)).unwrap_or_default();
        let id = EventId(uuid::Uuid::from_u64_pair(
            0,
            self.cluster.world.below(u64::MAX),
        ));
        let payload = Payload::new(Topic::OperatorCommand(service).name("operator"), body);
        Envelope::new(id, "operator".into(), self.cluster.broker.now(), payload)
    }

    pub(super) fn give_order(&self, order: &Envelope) {
        self.cluster
            .broker
            .publish(Message::of(Broker::NAMESPACE, order), false);
    }

    /// Makes a call on a replica that has the handler, until it gets an answer or an error that will not pass.
    async fn keep_asking<T>(
        &self,
        handler: &str,
        call: impl AsyncFn(&Service) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        loop {
            let service = self.server_of(handler).await;
            match service
                .replica
                .lifecycle
                .killed
                .run_until_cancelled(call(&service))
                .await
            {
                None => {}
                Some(Err(error)) if error.is_transient() || matches!(error, Error::NotFound(_)) => {
                }
                Some(result) => return result,
            }
            self.pause(began, &format!("`{handler}` still does not answer"))
                .await;
        }
    }

    /// Asks once, and goes without an answer if the replica fails.
    pub(super) async fn try_cancel(&self, owner: &Service, saga: &SagaDefinition, id: &str) {
        let _ = owner
            .replica
            .lifecycle
            .killed
            .run_until_cancelled(self.ask_to_cancel(owner, saga, id))
            .await;
    }

    async fn ask_to_cancel(
        &self,
        owner: &Service,
        saga: &SagaDefinition,
        id: &str,
    ) -> Result<Cancellation, Error> {
        let answer = owner.cancel_saga(saga, id, "the test asks").await?;
        self.note(saga.kind(), id, Answer::Cancel(answer));
        Ok(answer)
    }

    /// If the run has meddling callers, asks for the saga's status until it has a verdict.
    async fn poll_status(&self, saga: &SagaDefinition, id: &str) -> std::convert::Infallible {
        while self.cluster.has(Hazard::Meddling) && self.cluster.world.is_stormy() {
            sleep(self.cluster.world.up_to(Duration::from_secs(1))).await;
            let owner = self.server_of(&saga.handler_name(0)).await;
            let client = SagaClient::new(&owner, saga);
            let status = owner
                .replica
                .lifecycle
                .killed
                .run_until_cancelled(client.status(id, Duration::ZERO))
                .await;
            if let Some(decision) = status.and_then(|status| status.ok()?.verdict) {
                self.note(
                    saga.kind(),
                    id,
                    Answer::Verdict {
                        is_committed: decision == RawVerdict::Commit,
                    },
                );
                break;
            }
        }
        std::future::pending().await
    }

    fn note(&self, kind: &str, id: &str, answer: Answer) {
        let place = self.cluster.broker.state.lock().history.len();
        self.told.lock().push(Told {
            kind: kind.into(),
            id: id.into(),
            answer,
            place,
            time: self.cluster.broker.now(),
        });
    }
}
