//! Makes the calls that turns have claimed, and keeps their claims while they last.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pavane_protocol::{Phase, Version};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::Instrument;

use crate::Context;
use crate::handler::method::Prepared;
use crate::handles::supervisor::RETRY;
use crate::metrics::Measure;
use crate::record::key::{Key, Tag};
use crate::record::{self, Work};
use crate::shared::Shared;
use crate::turn::CLAIM;
use crate::turn::gate::Room;
use crate::turn::input::{Act, Input, Reply};

const RENEW_AFTER: Duration = Duration::from_secs(3);

/// A job that a turn has claimed. Without a call, it is to run in a turn of its own.
pub(crate) struct Launch {
    pub key: Key,
    pub token: u64,
    /// No later than the claim's end by the store's clock.
    pub expires: Instant,
    pub call: Option<OutsideCall>,
}

pub(crate) struct OutsideCall {
    pub prepared: Prepared,
    pub cx: Context,
    pub timeout: Duration,
    pub room: Room,
}

/// Starts the jobs that one turn has claimed, in the log row `row`.
pub(crate) fn launch(shared: &Arc<Shared>, launches: Vec<Launch>, row: Option<Version>) {
    if launches.is_empty() {
        return;
    }
    let waiter = shared.clone();
    let is_journalled = async move {
        match row {
            Some(row) => waiter.durability.until_journalled(row).await.is_ok(),
            None => true,
        }
    };
    let is_journalled = is_journalled.boxed().shared();
    for launch in launches {
        shared
            .lifecycle
            .spawn_work(launch.run(shared.clone(), is_journalled.clone()));
    }
}

impl Launch {
    async fn run(mut self, shared: Arc<Shared>, is_journalled: impl Future<Output = bool>) {
        let Some(call) = self.call.take() else {
            let _ = shared
                .turns
                .submit(Input::Task(self.key, Act::Alone(self.token)))
                .await;
            return;
        };
        let mut claim = std::pin::pin!(self.keep_claim(&shared, call.room.bytes));
        let calling = async {
            // A store that is rebuilt from the journal must know that the call may have been made.
            if is_journalled.await {
                Some(self.make(call, &shared).await)
            } else {
                None
            }
        };
        let act = tokio::select! { biased;
            () = &mut claim => None,
            act = calling => act,
        };
        let Some(act) = act else { return };
        // If the store stays down the claim lapses, and the attempt counts as lost.
        let mut recording = std::pin::pin!(async {
            let ticket = shared
                .turns
                .enqueue(Input::Task(self.key.clone(), act))
                .await;
            shared.turns.wait_with_retries(vec![ticket], 8).await;
        });
        // The result may have to wait behind other inputs, so the claim is kept meanwhile.
        tokio::select! { biased;
            () = &mut recording => {}
            () = claim => recording.await,
        }
    }

    async fn make(&self, call: OutsideCall, shared: &Shared) -> Act {
        let OutsideCall {
            prepared,
            mut cx,
            timeout,
            room: _room,
        } = call;
        let is_forward = cx.call.phase == Phase::Forward;
        if is_forward && self.key.is(Tag::Step) && is_called_off(shared, &self.key).await {
            return Act::Recall(self.token);
        }
        let span = crate::handler::span::enter(&shared.service.name, &mut cx.call);
        let began = Instant::now();
        let result = prepared
            .run_within(timeout, &mut cx, None)
            .instrument(span.clone())
            .await;
        let took = began.elapsed();
        crate::handler::span::leave(&span, result.as_ref().err());
        if is_forward && result.is_ok() {
            shared.gates[&cx.call.handler].note_call(took);
        }
        shared.metrics.record([Measure::Ran {
            handler: cx.call.handler.clone(),
            failed: result.is_err(),
            took,
        }]);
        Act::Return(
            self.token,
            Box::new(result.map(|answer| (answer, cx.effects.into_inner(), cx.call.origin.trace))),
        )
    }

    /// Returns once the claim can no longer be relied on. The call is then dropped, before another can start.
    async fn keep_claim(&self, shared: &Shared, bytes: usize) {
        let mut expires = self.expires;
        loop {
            sleep_until(expires - (CLAIM - RENEW_AFTER)).await;
            let asked = Instant::now();
            let renewal = Input::Task(
                self.key.clone(),
                Act::Renew {
                    token: self.token,
                    bytes,
                },
            );
            match timeout_at(expires, shared.turns.submit(renewal)).await {
                Ok(Ok(Reply::Renewed(true))) => expires = asked + CLAIM,
                Ok(Err(_)) if Instant::now() + RETRY < expires => sleep(RETRY).await,
                _ => return,
            }
        }
    }
}

/// The wait for the journal may have been long, so a step looks at its record once more before its call leaves.
async fn is_called_off(shared: &Shared, key: &Key) -> bool {
    loop {
        let found = shared
            .database
            .lookup_verified(std::slice::from_ref(key))
            .await;
        match found.and_then(|found| {
            found
                .first()
                .map(|found| record::decode::<Work>(key, &found.value))
                .transpose()
        }) {
            Ok(work) => return work.is_none_or(|work| work.step.should_skip_call()),
            Err(_) => sleep(RETRY).await,
        }
    }
}
