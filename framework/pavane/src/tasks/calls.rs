//! Makes the outside calls that turns have claimed, and renews their claims while they last.
//!
//! ```text
//! turn claims --> claim is in the journal --> call --> turn records the result
//!                 \____________ claim is renewed every few seconds ___________/
//! ```
//!
//! If the replica dies at any point, the claim lapses. The scheduler then counts the attempt as one
//! that failed and may have had its effect.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pavane_protocol::{Name, Phase, Version};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::Instrument;

use crate::handler::span;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::supervisor::RETRY;
use crate::handles::turns::Turns;
use crate::metrics::{Measure, Metrics};
use crate::record::key::Tag;
use crate::record::{ClaimToken, WorkKey};
use crate::turn::command::{ClaimStatus, RenewClaim};
use crate::turn::gate::Gates;
use crate::turn::{CLAIM_DURATION, CallResult, ClaimedJob, Input, JobUpdate, OutsideCall};

/// How old a claim is when it is renewed.
const RENEW_AFTER: Duration = Duration::from_secs(3);
/// How often a call's result is handed to the store. If that stays down, the claim lapses.
const RECORD_ATTEMPTS: usize = 8;

pub(crate) struct Calls {
    pub service: Name,
    pub lifecycle: Arc<Lifecycle>,
    pub database: Arc<Database>,
    pub durability: Arc<Durability>,
    pub turns: Arc<Turns>,
    pub gates: Arc<Gates>,
    pub metrics: Arc<Metrics>,
}

impl Calls {
    /// Starts the jobs that one turn has claimed. `row` is that turn's outbox row.
    pub fn start_all(self: &Arc<Self>, jobs: Vec<ClaimedJob>, row: Option<Version>) {
        if jobs.is_empty() {
            return;
        }
        let durability = self.durability.clone();
        let is_journalled = async move {
            match row {
                Some(row) => durability.until_journalled(row).await.is_ok(),
                None => true,
            }
        };
        // The jobs wait together, so that at most one of them polls the store.
        let is_journalled = is_journalled.boxed().shared();
        for job in jobs {
            self.lifecycle
                .spawn_work(self.clone().run(job, is_journalled.clone()));
        }
    }

    async fn run(self: Arc<Self>, job: ClaimedJob, is_journalled: impl Future<Output = bool>) {
        let ClaimedJob {
            key,
            token,
            expires,
            call,
        } = job;
        let Some(call) = call else {
            // If this fails, the claim lapses.
            let _ = self
                .turns
                .apply(Input::Job(key, JobUpdate::RunAlone(token)))
                .await;
            return;
        };

        let renewal = RenewClaim {
            key: key.clone(),
            token,
            bytes: call.permit.bytes,
        };
        let mut claim_lost = std::pin::pin!(self.keep_claim(renewal, expires));
        let calling = async {
            // A store that is rebuilt from the journal must know that the call may have been made.
            if !is_journalled.await {
                return None;
            }
            Some(self.make_call(&key, token, call).await)
        };
        let update = tokio::select! { biased;
            // The call is dropped here, before another replica can start the next attempt.
            () = &mut claim_lost => None,
            update = calling => update,
        };
        let Some(update) = update else {
            return;
        };

        // The result may have to wait behind other inputs, so the claim is kept meanwhile.
        let mut recording = std::pin::pin!(self.record(key, update));
        tokio::select! { biased;
            () = &mut recording => {}
            () = claim_lost => recording.await,
        }
    }

    async fn make_call(&self, key: &WorkKey, token: ClaimToken, call: OutsideCall) -> JobUpdate {
        let OutsideCall {
            prepared,
            mut context,
            timeout,
            permit: _permit,
        } = call;
        let is_forward = context.call.phase == Phase::Forward;
        if is_forward && key.is(Tag::Step) && self.is_no_longer_wanted(key).await {
            return JobUpdate::CallNotMade(token);
        }

        let span = span::enter(&self.service, &mut context.call);
        let began = Instant::now();
        let outcome = prepared
            .run_within(timeout, &mut context, None)
            .instrument(span.clone())
            .await;
        let took = began.elapsed();
        span::leave(&span, outcome.as_ref().err());

        let handler = context.call.handler;
        if is_forward && outcome.is_ok() {
            self.gates.of(&handler).note_successful_call(took);
        }
        self.metrics.record([Measure::HandlerRan {
            handler,
            failed: outcome.is_err(),
            took,
        }]);

        let returned = outcome.map(|answer| CallResult {
            answer,
            effects: context.effects.into_inner(),
            trace: context.call.origin.trace,
        });
        JobUpdate::CallReturned(token, Box::new(returned))
    }

    /// The wait for the journal may have been long, and the saga may have been aborted meanwhile.
    async fn is_no_longer_wanted(&self, key: &WorkKey) -> bool {
        loop {
            match self.database.read_verified(key).await {
                Ok(Some(work)) => return work.step.should_skip_call(),
                Ok(None) => return true,
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    async fn record(&self, key: WorkKey, update: JobUpdate) {
        let ticket = self.turns.enqueue(Input::Job(key, update)).await;
        self.turns
            .wait_with_retries(vec![ticket], RECORD_ATTEMPTS)
            .await;
    }

    /// Renews the claim, and returns once it can no longer be relied on.
    async fn keep_claim(&self, renewal: RenewClaim, mut expires: Instant) {
        loop {
            sleep_until(expires - (CLAIM_DURATION - RENEW_AFTER)).await;
            let asked = Instant::now();
            match timeout_at(expires, self.turns.submit(renewal.clone())).await {
                Ok(Ok(ClaimStatus::Renewed)) => expires = asked + CLAIM_DURATION,
                Ok(Err(_)) if Instant::now() + RETRY < expires => sleep(RETRY).await,
                _ => return,
            }
        }
    }
}
