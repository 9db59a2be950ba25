//! Finds what a build would take away from the sagas in flight.

use std::collections::BTreeMap;

use pavane::protocol::{
    HandlerInfo, HandlerKind, Name, RawVerdict, StepIndex, StepState, TrackedSaga,
};
use pavane_tracker::flows::{self, Manifests};

use super::in_flight::InFlight;
use super::lookup::{find_contract, find_handler, shapes_of};

/// What the sagas in flight need, and would not get from `after`.
pub fn known(in_flight: &InFlight, running: &Manifests, after: &Manifests) -> Vec<String> {
    let deploy = Deploy { running, after };
    let mut ids_by_problem = BTreeMap::<String, Vec<&Name>>::new();
    for track in in_flight.sagas.values() {
        for problem in deploy.saga_problems(track) {
            let ids = ids_by_problem.entry(problem).or_default();
            ids.push(&track.saga.id);
        }
    }

    let mut problems = Vec::new();
    for (problem, ids) in ids_by_problem {
        problems.push(format!(
            "{} sagas in flight would be stranded, such as {:?}: {problem}",
            ids.len(),
            ids[0]
        ));
    }
    problems
}

/// What `after` takes away from the kinds whose old sagas could not be listed. An owner's silence
/// does not show that there are none.
pub fn possible(in_flight: &InFlight, running: &Manifests, after: &Manifests) -> Vec<String> {
    let deploy = Deploy { running, after };
    let mut problems = Vec::new();
    for handler in deploy.running_handlers() {
        let (HandlerKind::Step { saga: kind, .. } | HandlerKind::Guest(kind)) = &handler.kind
        else {
            continue;
        };
        let Some(why) = in_flight.unlisted_kinds.get(kind) else {
            continue;
        };

        let is_step = matches!(handler.kind, HandlerKind::Step { .. });
        let losses = if is_step && find_handler(after, &handler.name).is_none() {
            vec![format!("nobody would serve {}", handler.name)]
        } else {
            deploy.dropped_methods(&handler.name, Methods::BOTH)
        };
        for loss in losses {
            problems.push(format!(
                "{loss}, and {why} for sagas in flight that are older than the stream"
            ));
        }
    }
    problems
}

/// A set of the methods that run after a verdict.
#[derive(Clone, Copy)]
struct Methods {
    complete: bool,
    compensate: bool,
}

impl Methods {
    const BOTH: Self = Self {
        complete: true,
        compensate: true,
    };
    const NEITHER: Self = Self {
        complete: false,
        compensate: false,
    };

    /// The methods that a saga may yet call for.
    fn owed_by(track: &TrackedSaga) -> Self {
        let pivot = track.saga.plan.pivot();
        let is_past_pivot = pivot.is_some_and(|pivot| track.succeeded.contains(pivot));
        match track.verdict {
            Some(RawVerdict::Commit) => Self {
                complete: true,
                compensate: false,
            },
            Some(RawVerdict::Abort(_)) => Self {
                complete: false,
                compensate: true,
            },
            None => Self {
                complete: true,
                compensate: !is_past_pivot,
            },
        }
    }
}

/// The services before and after a build is deployed.
struct Deploy<'a> {
    running: &'a Manifests,
    after: &'a Manifests,
}

impl Deploy<'_> {
    fn running_handlers(&self) -> impl Iterator<Item = &HandlerInfo> {
        let manifests = self.running.values();
        manifests.flat_map(|manifest| &manifest.handlers)
    }

    fn saga_problems(&self, track: &TrackedSaga) -> Vec<String> {
        let mut problems = Vec::new();
        let unsettled = track.saga.plan.all() - track.settled;
        for step in unsettled.iter() {
            problems.extend(self.step_problems(track, step));
        }
        for handler in self.running_handlers() {
            if matches!(&handler.kind, HandlerKind::Guest(kind) if *kind == track.saga.kind) {
                problems.extend(self.dropped_methods(&handler.name, Methods::owed_by(track)));
            }
        }
        problems
    }

    fn step_problems(&self, track: &TrackedSaga, step: StepIndex) -> Vec<String> {
        let name = handler_name(track, step);
        let Some(handler) = find_handler(self.after, &name) else {
            return vec![format!("nobody would serve {name}")];
        };
        let may_be_compensated = !track.saga.plan.is_final(step);

        // This includes a step that has yet to run, since it may do so on the old build before the
        // deploy is over.
        let mut problems = Vec::new();
        if !track.skipped.contains(step) {
            let mut owed = Methods::owed_by(track);
            owed.compensate &= may_be_compensated;
            problems = self.dropped_methods(&name, owed);
        }

        // The first step runs as the saga starts.
        if step == 0 || !has_yet_to_run(track, step) {
            return problems;
        }
        let contract = handler.contract.as_ref();
        let is_built_as_final = contract.is_some_and(|contract| contract.is_final);
        if problems.is_empty() && is_built_as_final && may_be_compensated {
            problems.push(format!(
                "{name} would have no undo, and their plan may undo it"
            ));
        }
        let mut inputs = handler.events.iter();
        if let Some(event) = inputs.find(|event| !self.is_supplied(track, step, event)) {
            problems.push(format!(
                "{name} would need {event}, which their plan does not give it"
            ));
        }
        problems
    }

    /// Whether a step directly upstream emits the event, before or after the deploy. An event that
    /// no step is known to emit counts as supplied.
    fn is_supplied(&self, track: &TrackedSaga, step: StepIndex, event: &str) -> bool {
        let emitters: Vec<&str> = shapes_of(self.running, event)
            .chain(shapes_of(self.after, event))
            .flat_map(|(_, shape)| &shape.emitted_by)
            .map(|(emitter, _)| emitter.as_str())
            .collect();
        let mut parents = track.saga.plan.step(step).parents.iter();
        emitters.is_empty()
            || parents.any(|parent| emitters.contains(&handler_name(track, parent).as_str()))
    }

    /// Names those of the `owed` methods that a handler has now, and would lose.
    fn dropped_methods(&self, handler: &str, owed: Methods) -> Vec<String> {
        let Some(before) = find_contract(self.running, handler) else {
            return Vec::new();
        };
        let mut kept = Methods::NEITHER;
        if let Some(new_handler) = find_handler(self.after, handler) {
            // A manifest of release 0.1 does not say which methods a handler has.
            let Some(contract) = &new_handler.contract else {
                return Vec::new();
            };
            kept.complete = contract.complete;
            kept.compensate = contract.compensate;
        }

        let mut problems = Vec::new();
        if owed.complete && before.complete && !kept.complete {
            problems.push(format!(
                "{handler} would lose its `complete`, which may be owed"
            ));
        }
        if owed.compensate && before.compensate && !kept.compensate {
            problems.push(format!(
                "{handler} would lose its compensation, which may be owed"
            ));
        }
        problems
    }
}

fn handler_name(track: &TrackedSaga, step: StepIndex) -> String {
    flows::step_handler(&track.saga.kind, &track.saga.plan.step(step).name)
}

fn has_yet_to_run(track: &TrackedSaga, step: StepIndex) -> bool {
    track.verdict.is_none()
        && matches!(
            track.state(step),
            StepState::Pending | StepState::Running | StepState::Parked
        )
}
