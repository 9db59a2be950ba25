//! The sagas in flight, and what a build would take away from them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use pavane::ReadFrom;
use pavane::admin::{Operator, Unanswered};
use pavane::protocol::{
    HandlerKind, Name, RawVerdict, RunId, StepIndex, StepState, Timestamp, TrackedSaga,
};
use pavane_tracker::Stores;

use super::{contract, servers, shapes};
use crate::stream::{self, Manifests};

#[derive(Default)]
pub struct InFlight {
    pub sagas: BTreeMap<RunId, TrackedSaga>,
    /// The kinds that may have older sagas than those, each with why its owner has not listed them.
    unlisted: BTreeMap<Name, String>,
}

impl InFlight {
    /// Reads the stream, and asks each owner for the sagas that are older than that.
    pub async fn find(operator: &Operator, running: &Manifests) -> Result<Self> {
        let mut found = Self::default();
        let mut ended = BTreeSet::new();
        stream::each(operator, ReadFrom::Beginning, &[], |message| {
            if let Ok(event) = message.event()
                && let Some(saga) = event
                    .saga
                    .as_ref()
                    .filter(|saga| !ended.contains(&saga.run))
            {
                let track = found
                    .sagas
                    .entry(saga.run)
                    .or_insert_with(|| TrackedSaga::new(saga.clone()));
                track.fold(&event);
                if track.settled_at.is_some() {
                    found.sagas.remove(&saga.run);
                    ended.insert(saga.run);
                }
            }
            Ok(())
        })
        .await?;

        // It is read after the stream, so that what expired in the meantime is asked for.
        let extent = operator.extent().await?;
        let stores = Stores {
            operator,
            manifests: running,
            before: extent.reaches_back_to,
        };
        let mut kinds_by_owner = BTreeMap::<Name, Vec<Name>>::new();
        for (kind, owner) in pavane_tracker::owners(running) {
            kinds_by_owner.entry(owner.clone()).or_default().push(kind);
        }
        for (owner, kinds) in kinds_by_owner {
            if let Err(problem) = found.add_older(&stores, &owner).await
                && extent.first > 1
            {
                found.unlisted.extend(
                    kinds
                        .into_iter()
                        .map(|kind| (kind, format!("{owner} cannot be asked ({problem})"))),
                );
            }
        }
        Ok(found)
    }

    async fn add_older(&mut self, stores: &Stores<'_>, owner: &Name) -> Result<(), Unanswered> {
        let mut after = None;
        loop {
            let (sagas, next) = match stores.open_sagas(owner, after).await {
                Err(Unanswered::OldRelease) if has_none_older(stores, owner).await => return Ok(()),
                page => page?,
            };
            for saga in sagas {
                let known = self.sagas.remove(&saga.run());
                self.sagas.insert(saga.run(), saga.merged_with(known));
            }
            if next.is_none() {
                return Ok(());
            }
            after = next;
        }
    }

    /// What the sagas in flight need, and would not get from `after`.
    pub fn stranded(&self, running: &Manifests, after: &Manifests) -> Vec<String> {
        let mut stranded = BTreeMap::<String, Vec<&Name>>::new();
        for track in self.sagas.values() {
            let unsettled = track.saga.plan.all() - track.settled;
            let steps = unsettled
                .iter()
                .flat_map(|step| step_problems(track, step, running, after));
            for problem in steps.chain(guest_problems(track, running, after)) {
                stranded.entry(problem).or_default().push(&track.saga.id);
            }
        }
        let describe = |(problem, ids): (String, Vec<&Name>)| {
            format!(
                "{} sagas in flight would be stranded, such as {:?}: {problem}",
                ids.len(),
                ids[0]
            )
        };
        stranded.into_iter().map(describe).collect()
    }

    /// What `after` takes away from kinds whose old sagas could not be seen. Silence does not show that there are none.
    pub fn unverified(&self, running: &Manifests, after: &Manifests) -> Vec<String> {
        let mut problems = Vec::new();
        for handler in running.values().flat_map(|manifest| &manifest.handlers) {
            let (HandlerKind::Step { saga: kind, .. } | HandlerKind::Guest(kind)) = &handler.kind
            else {
                continue;
            };
            let Some(why) = self.unlisted.get(kind) else {
                continue;
            };
            let is_step = matches!(handler.kind, HandlerKind::Step { .. });
            let losses = if is_step && servers(after, &handler.name).next().is_none() {
                vec![format!("nobody would serve {}", handler.name)]
            } else {
                dropped_methods(
                    &handler.name,
                    Owed {
                        complete: true,
                        compensate: true,
                    },
                    running,
                    after,
                )
            };
            for loss in losses {
                problems.push(format!(
                    "{loss}, and {why} for sagas in flight that are older than the stream"
                ));
            }
        }
        problems
    }
}

/// Whether the owner's vitals show that its oldest open saga is still in the stream.
async fn has_none_older(stores: &Stores<'_>, owner: &str) -> bool {
    let Ok(Some(vitals)) = stores.operator.vitals(owner).await else {
        return false;
    };
    let Ok(age) = Duration::try_from_secs_f64(vitals.oldest_saga_age) else {
        return false;
    };
    age.is_zero() || Timestamp::from(SystemTime::now()) - age >= stores.before
}

/// The methods that a saga may yet call for.
#[derive(Clone, Copy)]
struct Owed {
    complete: bool,
    compensate: bool,
}

impl Owed {
    fn by(track: &TrackedSaga) -> Self {
        let is_past_pivot = track
            .saga
            .plan
            .pivot()
            .is_some_and(|pivot| track.succeeded.contains(pivot));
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

fn dropped_methods(
    handler: &str,
    owed: Owed,
    running: &Manifests,
    after: &Manifests,
) -> Vec<String> {
    let Some(before) = contract(running, handler) else {
        return Vec::new();
    };
    let (completes, compensates) = match servers(after, handler)
        .next()
        .map(|(_, handler)| &handler.contract)
    {
        Some(Some(now)) => (now.complete, now.compensate),
        // A manifest of release 0.1 does not say.
        Some(None) => return Vec::new(),
        None => (false, false),
    };
    let mut problems = Vec::new();
    if owed.complete && before.complete && !completes {
        problems.push(format!(
            "{handler} would lose its `complete`, which may be owed"
        ));
    }
    if owed.compensate && before.compensate && !compensates {
        problems.push(format!(
            "{handler} would lose its compensation, which may be owed"
        ));
    }
    problems
}

fn guest_problems(track: &TrackedSaga, running: &Manifests, after: &Manifests) -> Vec<String> {
    let handlers = running.values().flat_map(|manifest| &manifest.handlers);
    let guests = handlers.filter(
        |handler| matches!(&handler.kind, HandlerKind::Guest(kind) if *kind == track.saga.kind),
    );
    guests
        .flat_map(|guest| dropped_methods(&guest.name, Owed::by(track), running, after))
        .collect()
}

fn step_problems(
    track: &TrackedSaga,
    step: StepIndex,
    running: &Manifests,
    after: &Manifests,
) -> Vec<String> {
    let plan = &track.saga.plan;
    let name_of = |step| format!("{}.{}", track.saga.kind, plan.step(step).name);
    let name = name_of(step);
    let Some((_, handler)) = servers(after, &name).next() else {
        return vec![format!("nobody would serve {name}")];
    };

    let mut problems = Vec::new();
    // A step that has yet to run may do so on the old build before the deploy is over.
    if !track.skipped.contains(step) {
        let mut owed = Owed::by(track);
        owed.compensate &= !plan.is_final(step);
        problems.extend(dropped_methods(&name, owed, running, after));
    }
    let has_yet_to_run = track.verdict.is_none()
        && matches!(
            track.state(step),
            StepState::Pending | StepState::Running | StepState::Parked
        );
    if step == 0 || !has_yet_to_run {
        return problems;
    }
    if problems.is_empty()
        && handler.contract.as_ref().is_some_and(|it| it.is_final)
        && !plan.is_final(step)
    {
        problems.push(format!(
            "{name} would have no undo, and their plan may undo it"
        ));
    }
    let is_supplied = |event: &&Name| {
        let known = shapes(running)
            .chain(shapes(after))
            .filter(|(_, shape)| shape.name == *event);
        let emitters = Vec::from_iter(
            known
                .flat_map(|(_, shape)| &shape.emitted_by)
                .map(|(emitter, _)| emitter.to_string()),
        );
        emitters.is_empty()
            || plan
                .step(step)
                .parents
                .iter()
                .any(|parent| emitters.contains(&name_of(parent)))
    };
    if let Some(event) = handler.events.iter().find(|event| !is_supplied(event)) {
        problems.push(format!(
            "{name} would need {event}, which their plan does not give it"
        ));
    }
    problems
}
