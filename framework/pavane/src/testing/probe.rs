//! Stands between the runtime and each handler, to make it fail, repeat or wait, and to note what it did.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{EventId, Name, Phase, Timestamp};

use crate::handler::method::Answer;
use crate::handler::method::Mode;
use crate::handler::method::Prepared;
use crate::handler::registry::Registry;
use crate::record::Obligations;
use crate::{Call, Failure};

/// What to do to a handler's method. See [`Harness::inject`](super::Harness::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Its next attempts, this many, fail before they run.
    Fail(u32),
    /// Its next attempts, this many, run and then have their answers lost. So it runs again.
    Repeat(u32),
    /// In each saga, it starts this much later.
    Delay(Duration),
}

/// What has become of one step in one saga.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Calls {
    /// Forward calls to the outside.
    pub forward: u32,
    /// Forward calls that said for certain that they had done nothing.
    pub refused: u32,
    /// Forward attempts that succeeded. Only one of them was committed.
    pub succeeded: u32,
    /// Those of them that were made by a build which has a compensation.
    pub succeeded_with_undo: u32,
    /// A build that has a compensation made a forward call to the outside.
    pub left_with_undo: bool,
    pub compensated: bool,
    pub completed: bool,
}

/// What the probes of all replicas share.
#[derive(Default)]
pub(crate) struct Notes {
    pub faults: Mutex<Vec<(Name, Phase, Fault)>>,
    delayed: Mutex<BTreeMap<(Name, EventId, u8), Timestamp>>,
    pub calls: Mutex<BTreeMap<(EventId, Name), Calls>>,
}

/// One replica's probe.
pub(crate) struct Probe {
    notes: Arc<Notes>,
    /// What each handler of the replica's build promises.
    obligations: BTreeMap<Name, Obligations>,
}

impl Notes {
    /// The fault for this attempt, if it has one.
    fn fault(&self, call: &Call) -> Option<Fault> {
        let mut faults = self.faults.lock();
        let (.., fault) = faults
            .iter_mut()
            .find(|(handler, phase, _)| *handler == call.handler && *phase == call.phase)?;
        let struck = *fault;
        match fault {
            Fault::Fail(left) | Fault::Repeat(left) => *left = left.checked_sub(1)?,
            Fault::Delay(_) => {}
        }
        Some(struck)
    }
}

impl Probe {
    pub fn new(notes: Arc<Notes>, registry: &Registry) -> Self {
        let obligations = registry
            .handlers
            .values()
            .map(|handler| (handler.name.clone(), handler.spec.obligations()));
        Self {
            notes,
            obligations: obligations.collect(),
        }
    }
}
impl crate::definition::Interceptor for Probe {
    fn wrap(self: Arc<Self>, mode: Mode, inner: Prepared) -> Prepared {
        let probe = self.clone();
        Prepared::new(inner.keys.clone(), move |cx, sql| {
            Box::pin(async move {
                let fault = probe.notes.fault(cx);
                match fault {
                    Some(Fault::Fail(_)) => {
                        return Err(Failure::retry("the test made this attempt fail"));
                    }
                    Some(Fault::Delay(delay)) if mode == Mode::Outside => {
                        tokio::time::sleep(delay).await
                    }
                    // Sleeping here would hold up the turn, and with it the whole service.
                    Some(Fault::Delay(delay)) => {
                        let until = *probe
                            .notes
                            .delayed
                            .lock()
                            .entry((cx.handler.clone(), cx.identity, cx.phase as u8))
                            .or_insert(cx.now + delay);
                        if cx.now < until {
                            return Err(Failure::until(until, "the test delays this step"));
                        }
                    }
                    _ => {}
                }
                let (key, phase) = ((cx.identity, cx.handler.clone()), cx.phase);
                let note = |change: &dyn Fn(&mut Calls)| {
                    change(probe.notes.calls.lock().entry(key.clone()).or_default())
                };
                let has_undo = probe
                    .obligations
                    .get(&cx.handler)
                    .is_some_and(|owes| owes.compensation);
                if mode == Mode::Outside && phase == Phase::Forward {
                    note(&|calls| {
                        calls.forward += 1;
                        calls.left_with_undo |= has_undo;
                    });
                }
                let answer = inner.run(cx, sql).await?;
                match (phase, &answer) {
                    (Phase::Forward, Answer::Rejected(_) | Answer::Skipped(_)) => {
                        note(&|calls| calls.refused += 1)
                    }
                    (Phase::Compensate, _) => note(&|calls| calls.compensated = true),
                    (Phase::Complete, _) => note(&|calls| calls.completed = true),
                    (Phase::Forward, _) => note(&|calls| {
                        calls.succeeded += 1;
                        calls.succeeded_with_undo += u32::from(has_undo);
                    }),
                    _ => {}
                }
                if matches!(fault, Some(Fault::Repeat(_))) {
                    Err(Failure::retry("the test lost this attempt's answer"))
                } else {
                    Ok(answer)
                }
            })
        })
    }
}
