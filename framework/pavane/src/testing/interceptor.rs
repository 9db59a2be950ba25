//! Stands between the runtime and each handler, to make the handler fail, repeat or wait, and to
//! record what it did.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{EventId, Name, Phase, Timestamp};

use crate::definition::Interceptor;
use crate::handler::method::{Answer, Mode, Prepared};
use crate::handler::registry::Registry;
use crate::record::Obligations;
use crate::{Call, Failure};

/// What to do to one of a handler's methods. See [`Harness::inject`](super::Harness::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The next attempts, this many, fail before the method runs.
    Fail(u32),
    /// In the next attempts, this many, the method runs and its answer is lost. So it runs again.
    Repeat(u32),
    /// In each saga, the method starts this much later.
    Delay(Duration),
}

/// Which of one step's methods have run in one saga.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepCalls {
    /// How often the forward method was started as an outside call.
    pub outside_calls: u32,
    /// How often the forward method rejected or skipped, and so said for certain that it had done
    /// nothing.
    pub refusals: u32,
    /// How often the forward method succeeded. Only one of these attempts was committed.
    pub successes: u32,
    /// How many of the successes were those of a build that has a compensation.
    pub successes_with_compensation: u32,
    /// A build that has a compensation started the forward method as an outside call.
    pub called_outside_with_compensation: bool,
    pub compensated: bool,
    pub completed: bool,
}

/// The faults that the test has asked for, and the calls that have been made. All replicas share
/// it.
#[derive(Default)]
pub(super) struct HandlerLog {
    faults: Mutex<Vec<InjectedFault>>,
    /// When each delayed method may start.
    delayed_until: Mutex<BTreeMap<(StepId, u8), Timestamp>>,
    calls: Mutex<BTreeMap<StepId, StepCalls>>,
}

/// The saga's run or the event, and the handler's name.
type StepId = (EventId, Name);

struct InjectedFault {
    handler: Name,
    phase: Phase,
    fault: Fault,
}

impl HandlerLog {
    /// Replaces the fault of one of a handler's methods.
    pub fn inject(&self, handler: Name, phase: Phase, fault: Fault) {
        let mut faults = self.faults.lock();
        faults.retain(|earlier| earlier.handler != handler || earlier.phase != phase);
        faults.push(InjectedFault {
            handler,
            phase,
            fault,
        });
    }

    pub fn calls_of(&self, identity: EventId, handler: Name) -> StepCalls {
        let calls = self.calls.lock();
        calls.get(&(identity, handler)).copied().unwrap_or_default()
    }

    /// The fault for this attempt, if it has one. An attempt uses up one of a fault's count.
    fn take_fault(&self, call: &Call) -> Option<Fault> {
        let mut faults = self.faults.lock();
        let injected = faults
            .iter_mut()
            .find(|injected| injected.handler == call.handler && injected.phase == call.phase)?;

        match &mut injected.fault {
            Fault::Fail(0) | Fault::Repeat(0) => return None,
            Fault::Fail(left) | Fault::Repeat(left) => *left -= 1,
            Fault::Delay(_) => {}
        }
        Some(injected.fault)
    }

    /// Makes a method start later. One that runs in a turn is put off, since sleeping would hold up
    /// the whole service.
    async fn delay(&self, call: &Call, mode: Mode, delay: Duration) -> Result<(), Failure> {
        if mode == Mode::Outside {
            tokio::time::sleep(delay).await;
            return Ok(());
        }

        let method = (step_id(call), call.phase as u8);
        let mut delayed_until = self.delayed_until.lock();
        let until = *delayed_until.entry(method).or_insert(call.now + delay);
        if call.now < until {
            return Err(Failure::until(until, "the test delays this step"));
        }
        Ok(())
    }

    fn record_outside_call(&self, step: StepId, has_compensation: bool) {
        let mut calls = self.calls.lock();
        let calls = calls.entry(step).or_default();
        calls.outside_calls += 1;
        calls.called_outside_with_compensation |= has_compensation;
    }

    fn record_answer(&self, step: StepId, phase: Phase, answer: &Answer, has_compensation: bool) {
        let mut calls = self.calls.lock();
        let calls = calls.entry(step).or_default();
        match (phase, answer) {
            (Phase::Forward, Answer::Rejected(_) | Answer::Skipped(_)) => calls.refusals += 1,
            (Phase::Forward, _) => {
                calls.successes += 1;
                calls.successes_with_compensation += u32::from(has_compensation);
            }
            (Phase::Compensate, _) => calls.compensated = true,
            (Phase::Complete, _) => calls.completed = true,
            _ => {}
        }
    }
}

fn step_id(call: &Call) -> StepId {
    (call.identity, call.handler.clone())
}

/// The interceptor of one replica.
pub(super) struct HandlerInterceptor {
    log: Arc<HandlerLog>,
    /// What each handler of the replica's build promises to do about a verdict.
    obligations: BTreeMap<Name, Obligations>,
}

impl HandlerInterceptor {
    pub fn new(log: Arc<HandlerLog>, registry: &Registry) -> Self {
        let obligations = registry
            .handlers
            .values()
            .map(|handler| (handler.name.clone(), handler.spec.obligations()))
            .collect();
        Self { log, obligations }
    }

    fn has_compensation(&self, handler: &Name) -> bool {
        let obligations = self.obligations.get(handler);
        obligations.is_some_and(|obligations| obligations.compensation)
    }
}

impl Interceptor for HandlerInterceptor {
    fn wrap(self: Arc<Self>, mode: Mode, method: Prepared) -> Prepared {
        Prepared::new(method.keys.clone(), move |cx, sql| {
            Box::pin(async move {
                let fault = self.log.take_fault(cx);
                match fault {
                    Some(Fault::Fail(_)) => {
                        return Err(Failure::retry("the test made this attempt fail"));
                    }
                    Some(Fault::Delay(delay)) => self.log.delay(cx, mode, delay).await?,
                    Some(Fault::Repeat(_)) | None => {}
                }

                let step = step_id(cx);
                let phase = cx.phase;
                let has_compensation = self.has_compensation(&cx.handler);
                if mode == Mode::Outside && phase == Phase::Forward {
                    self.log.record_outside_call(step.clone(), has_compensation);
                }
                let answer = method.run(cx, sql).await?;
                self.log
                    .record_answer(step, phase, &answer, has_compensation);

                if let Some(Fault::Repeat(_)) = fault {
                    return Err(Failure::retry("the test lost this attempt's answer"));
                }
                Ok(answer)
            })
        })
    }
}
