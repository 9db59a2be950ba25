//! Stands between the runtime and each handler, to make it fail, repeat or wait, and to note what it did.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{EventId, Name, Phase, Timestamp};

use crate::handler::spec::{Answer, Mode, Prepared};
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

/// What has become of one outside step in one saga.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Calls {
    pub forward: u32,
    /// Forward calls that said for certain that they had done nothing.
    pub refused: u32,
    pub compensated: bool,
}

#[derive(Default)]
pub(crate) struct Probe {
    pub faults: Mutex<Vec<(Name, Phase, Fault)>>,
    delayed: Mutex<BTreeMap<(Name, EventId, u8), Timestamp>>,
    pub calls: Mutex<BTreeMap<(EventId, Name), Calls>>,
}

impl Probe {
    /// The fault for this attempt, if it has one.
    fn fault(&self, call: &Call) -> Option<Fault> {
        let mut faults = self.faults.lock();
        let (.., fault) =
            faults.iter_mut().find(|(handler, phase, _)| *handler == call.handler && *phase == call.phase)?;
        let struck = *fault;
        match fault {
            Fault::Fail(left) | Fault::Repeat(left) => *left = left.checked_sub(1)?,
            Fault::Delay(_) => {}
        }
        Some(struck)
    }

    pub fn wrap(self: &Arc<Self>, mode: Mode, inner: Prepared) -> Prepared {
        let probe = self.clone();
        Prepared::new(inner.keys.clone(), move |cx, sql| {
            Box::pin(async move {
                let fault = probe.fault(cx);
                match fault {
                    Some(Fault::Fail(_)) => return Err(Failure::retry("the test made this attempt fail")),
                    Some(Fault::Delay(delay)) if mode == Mode::Outside => tokio::time::sleep(delay).await,
                    // Sleeping here would hold up the turn, and with it the whole service.
                    Some(Fault::Delay(delay)) => {
                        let until = *probe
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
                let note = |change: &dyn Fn(&mut Calls)| change(probe.calls.lock().entry(key.clone()).or_default());
                if mode == Mode::Outside && phase == Phase::Forward {
                    note(&|calls| calls.forward += 1);
                }
                let answer = inner.run(cx, sql).await?;
                match (phase, &answer) {
                    (Phase::Forward, Answer::Rejected(_) | Answer::Skipped(_)) => note(&|calls| calls.refused += 1),
                    (Phase::Compensate, _) => note(&|calls| calls.compensated = true),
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
