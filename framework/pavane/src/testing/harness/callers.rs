//! Plays callers and operators who ask again through any crash. Their answers are recorded, to be
//! checked at the end.

use std::convert::Infallible;
use std::time::Duration;

use pavane_protocol::{
    Action, Cancellation, Envelope, EventId, Finish, Json, Notice, OperatorCommand, Payload,
    RawVerdict, Topic,
};
use tokio::time::{Instant, sleep, timeout};

use super::Harness;
use super::time::WAIT_LIMIT;
use crate::service::SagaClient;
use crate::testing::FaultKind;
use crate::testing::checker::{Answer, RecordedAnswer};
use crate::testing::cluster::Replica;
use crate::turn::command::FinishStep;
use crate::{Error, Saga, Service, Step, Token, Verdict};
use pavane_events::dynamic::SagaDefinition;

const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Harness {
    /// Starts a saga as a careful caller would: it asks again through any crash until it hears that
    /// the saga is settled. Use it in a [storm](Self::storm), in place of [`Self::run`]. A
    /// simulation checks that the verdict stays true.
    ///
    /// # Panics
    ///
    /// If the owner refuses the start for good. It also panics if the saga has not settled after an
    /// hour, and then says what the saga is waiting for. It makes no jump in time, so use
    /// [`Self::start`] for a saga that takes longer.
    pub async fn insist<S: Saga>(&self, id: &str, request: &S::Request) -> Verdict<S> {
        let attempt = async |owner: &Service| {
            let saga = owner.start::<S>(id, request).await?;
            tokio::select! {
                biased;
                verdict = saga.settled() => verdict,
                never = self.poll_status(S::definition(), id) => match never {},
            }
        };

        let first_step = S::definition().handler_name(0);
        let verdict = match timeout(WAIT_LIMIT, self.keep_asking(&first_step, attempt)).await {
            Ok(Ok(verdict)) => verdict,
            Ok(Err(error)) => panic!("{id} did not start: {error}"),
            Err(_) => self.fail_as_unsettled::<S>(id).await,
        };

        let is_committed = verdict.is_committed();
        self.record_answer(S::KIND, id, Answer::Started);
        self.record_answer(S::KIND, id, Answer::Verdict { is_committed });
        verdict
    }

    /// Cancels a saga, and asks again through any crash. A simulation checks that the answer stays
    /// true.
    ///
    /// # Panics
    ///
    /// If no running service owns the saga, or the owner refuses for good, as it does for an
    /// invalid id.
    pub async fn cancel<S: Saga>(&self, id: &str) -> Cancellation {
        let attempt = async |owner: &Service| self.cancel_once(owner, S::definition(), id).await;
        match self
            .keep_asking(&S::definition().handler_name(0), attempt)
            .await
        {
            Ok(answer) => answer,
            Err(error) => panic!("{id} was not cancelled: {error}"),
        }
    }

    /// Gives a waiting step its result, and asks again through any crash. A simulation checks that
    /// the answer stays true.
    ///
    /// # Panics
    ///
    /// If no running service serves the step, or its handler does not return
    /// [`Deferred`](crate::Deferred).
    pub async fn finish<T: Step>(
        &self,
        _step: T,
        token: Token,
        result: Result<T::Output, T::Rejection>,
    ) -> Finish {
        let finishing = FinishStep::new::<T>(token, &result);
        let attempt = async |service: &Service| service.finish_step(finishing.clone()).await;
        let handler = T::Saga::definition().handler_name(T::INDEX);
        let answer = match self.keep_asking(&handler, attempt).await {
            Ok(answer) => answer,
            Err(error) => panic!("the run {token} was not finished: {error}"),
        };

        self.answers.lock().push(RecordedAnswer::Finish {
            run: token,
            step: T::INDEX,
            is_success: result.is_ok(),
            answer,
        });
        answer
    }

    /// Gives a service an operator command, and runs until all is [quiet](Self::quiet). It returns
    /// what the service did, or as an error why the service refused.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// use pavane::testing::Action;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    ///
    /// let answer = test.order("shop", Action::Rebuild("sales".into())).await;
    /// assert!(answer.is_err(), "the shop has no such view");
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the service does not answer, because it is stopped or there is none of this name.
    pub async fn order(&self, service: &str, action: Action) -> Result<String, String> {
        let command = self.new_command(service, action);
        loop {
            self.deliver(&command).await;
            if let Some(answer) = self.answer_to(command.id) {
                return answer;
            }

            // No service repairs a command that the broker has lost, so the operator has to give it
            // again.
            let broker = self.cluster.broker.state.lock();
            let was_lost = broker.removed.contains_key(&command.id);
            assert!(was_lost, "`{service}` did not answer");
        }
    }

    pub(in crate::testing) fn new_command(&self, service: &str, action: Action) -> Envelope {
        let command = OperatorCommand::new("the test", "to see", action);
        let name = Topic::OperatorCommand(service).name("operator");
        let payload = Payload::new(name, Json::of(&command).unwrap_or_default());

        let random = self.cluster.environment.below(u64::MAX);
        let id = EventId(uuid::Uuid::from_u64_pair(0, random));
        Envelope::new(id, "operator".into(), self.cluster.broker.now(), payload)
    }

    fn answer_to(&self, command_id: EventId) -> Option<Result<String, String>> {
        let broker = self.cluster.broker.state.lock();
        for event in broker.history.iter().rev() {
            if let Ok(Notice::CommandAnswered {
                command, result, ..
            }) = event.payload.body.parse()
                && command == command_id
            {
                return Some(result);
            }
        }
        None
    }

    /// Makes a call on a replica that has the handler, until it gets an answer or an error that
    /// will not pass.
    async fn keep_asking<T>(
        &self,
        handler: &str,
        call: impl AsyncFn(&Service) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        loop {
            let replica = self.replica_serving(handler).await;
            match replica.unless_killed(call(&replica.handle)).await {
                None => {}
                // A saga is not found if a store that went back has lost its start.
                Some(Err(Error::NotFound(_))) => {}
                Some(Err(error)) if error.is_transient() => {}
                Some(result) => return result,
            }
            self.back_off(began, || format!("`{handler}` still does not answer"))
                .await;
        }
    }

    /// Asks once, and goes without an answer if the replica fails.
    pub(in crate::testing) async fn try_cancel(
        &self,
        owner: &Replica,
        saga: &SagaDefinition,
        id: &str,
    ) {
        let _ = owner
            .unless_killed(self.cancel_once(&owner.handle, saga, id))
            .await;
    }

    async fn cancel_once(
        &self,
        owner: &Service,
        saga: &SagaDefinition,
        id: &str,
    ) -> Result<Cancellation, Error> {
        let answer = owner.cancel_saga(saga, id, "the test asks").await?;
        self.record_answer(saga.kind(), id, Answer::Cancel(answer));
        Ok(answer)
    }

    /// If the run has callers who do so, asks for the saga's status until it has a verdict. It
    /// never returns.
    async fn poll_status(&self, saga: &SagaDefinition, id: &str) -> Infallible {
        let environment = &self.cluster.environment;
        while self.cluster.has(FaultKind::Meddling) && environment.faults_enabled() {
            sleep(environment.up_to(MAX_POLL_INTERVAL)).await;

            let owner = self.replica_serving(&saga.handler_name(0)).await;
            let sagas = SagaClient::new(&owner.handle, saga);
            if let Some(Ok(status)) = owner.unless_killed(sagas.status(id, Duration::ZERO)).await
                && let Some(verdict) = status.verdict
            {
                let is_committed = verdict == RawVerdict::Commit;
                self.record_answer(saga.kind(), id, Answer::Verdict { is_committed });
                break;
            }
        }
        std::future::pending().await
    }

    fn record_answer(&self, kind: &str, id: &str, answer: Answer) {
        let broker = &self.cluster.broker;
        let position = broker.state.lock().history.len();
        self.answers.lock().push(RecordedAnswer::AboutId {
            kind: kind.into(),
            id: id.into(),
            answer,
            position,
            time: broker.now(),
        });
    }
}
