//! Explores every order of a saga's signals through the real state machines.
//!
//! A published signal stays deliverable to everyone for ever, which covers any order, delay and duplication. The
//! deadline may pass at any moment. Each step may succeed, skip, reject, wait or lose its answer, as its kind allows.

use std::time::Duration;

use pavane_protocol::*;
use stateright::{Checker, Model, Property};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    /// Runs outside the turn, and may lose its answer or wait.
    Outside,
    /// Starts the second saga.
    Parent,
    /// Reacts to the first step's success.
    Guest,
}

struct Part {
    saga: usize,
    role: Role,
    kind: Kind,
}

struct World {
    plans: Vec<Plan>,
    parts: Vec<Part>,
    has_fence: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Member {
    step: Participant,
    /// The truth in the outside world, which the step may not know.
    has_effect: bool,
    succeeded: bool,
    completed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    owners: Vec<Option<Owner>>,
    parts: Vec<Member>,
    /// Sorted, so that equal sets are equal states.
    signals: Vec<(usize, Signal)>,
    breach: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
enum Move {
    ToOwner(usize),
    ToPart(usize, usize),
    Deadline(usize),
    /// Does what the step's machine asks for.
    Follow(usize),
    End(usize, ForwardResult),
    Lose(usize),
    Finish(usize),
}

const NOW: fn() -> Timestamp = Timestamp::default;
const DEADLINE: Duration = Duration::from_secs(30);
const REJECTED: ForwardResult = ForwardResult::Rejected(Cause::Parent);

fn owner(plan: &Plan, is_child: bool) -> Option<Owner> {
    Some(Owner::new(
        plan,
        is_child,
        Some(NOW() + DEADLINE),
        Duration::MAX,
        NOW(),
    ))
}

impl World {
    /// Each saga is its plan's text, and a letter for each step: plain, outside, `e` for early, or `c` for a child.
    fn new(sagas: &[(&str, &str)]) -> Self {
        let (plans, mut parts) = (
            Vec::from_iter(sagas.iter().map(|(plan, _)| plan.parse::<Plan>().unwrap())),
            Vec::new(),
        );
        for (saga, (plan, (_, letters))) in plans.iter().zip(sagas).enumerate() {
            for (at, letter) in (0..).zip(letters.chars()) {
                let is_pivot = plan.pivot() == Some(at);
                let methods = VerdictMethods {
                    compensates: !is_pivot && letter != 'c',
                    early: letter == 'e',
                    completes: letter != 'c',
                };
                let (kind, role) = match letter {
                    'g' => (Kind::Guest, Role::guest(methods)),
                    'o' => (Kind::Outside, Role::step(plan, at, methods)),
                    'c' => (Kind::Parent, Role::step(plan, at, methods)),
                    _ => (Kind::Plain, Role::step(plan, at, methods)),
                };
                parts.push(Part { saga, role, kind });
            }
        }
        Self {
            plans,
            parts,
            has_fence: true,
        }
    }

    fn find(&self, wanted: impl Fn(&Part) -> bool) -> usize {
        self.parts.iter().position(wanted).unwrap()
    }

    fn publish(&self, state: &mut State, saga: usize, signal: Signal) {
        let is_verdict = |signal: &Signal| matches!(signal, Signal::Verdict { .. });
        if is_verdict(&signal)
            && state
                .signals
                .iter()
                .any(|(other, earlier)| *other == saga && is_verdict(earlier))
        {
            state.breach = Some("P2: two verdicts");
        }
        if !matches!(
            signal,
            Signal::Waiting { .. } | Signal::Overdue(_) | Signal::Settled(_)
        ) {
            state.signals.push((saga, signal));
            state
                .signals
                .sort_by_cached_key(|signal| format!("{signal:?}"));
        }
    }

    fn with_owner(
        &self,
        state: &mut State,
        saga: usize,
        act: impl FnOnce(&mut Owner, &Plan, &mut Vec<OwnerOutput>),
    ) {
        let mut says = Vec::new();
        state.owners[saga]
            .iter_mut()
            .zip([act])
            .for_each(|(owner, act)| act(owner, &self.plans[saga], &mut says));
        for said in says {
            // A child and its parent's step share a store, and so a turn.
            let parent = (saga == 1).then(|| self.find(|part| part.kind == Kind::Parent));
            match (&said, parent) {
                (OwnerOutput::Ready, Some(at)) => state.parts[at].step.child_ready(),
                (OwnerOutput::Signal(Signal::Settled(_)), Some(at)) => {
                    state.parts[at].step.child_settled()
                }
                (
                    OwnerOutput::Signal(Signal::Verdict {
                        verdict: RawVerdict::Abort(_),
                        ..
                    }),
                    Some(at),
                ) if state.parts[at].step.is_open() => {
                    self.end(state, at, REJECTED);
                }
                _ => {}
            }
            if let OwnerOutput::Signal(signal) = said {
                self.publish(state, saga, signal);
            }
        }
    }

    fn end(&self, state: &mut State, at: usize, ending: ForwardResult) {
        let (part, it) = (&self.parts[at], &mut state.parts[at]);
        it.succeeded = ending == ForwardResult::Succeeded;
        it.has_effect |= matches!(ending, ForwardResult::Succeeded | ForwardResult::Waits)
            && part.kind != Kind::Parent;
        if ending == ForwardResult::Spawned {
            let plan = if part.role.must_succeed() {
                self.plans[1].to_irrevocable()
            } else {
                self.plans[1].clone()
            };
            state.owners[1] = owner(&plan, true);
            state.parts[self.find(|part| part.saga == 1)].step.trigger();
        }
        if let Some(signal) = state.parts[at].step.end_forward(&part.role, ending) {
            self.publish(state, part.saga, signal);
        }
    }

    fn is_below(&self, lower: &Part, upper: &Part) -> bool {
        match (lower.role.index(), upper.role.index()) {
            (Some(low), Some(up)) if lower.saga == upper.saga => {
                self.plans[lower.saga].ancestors(low).contains(up)
            }
            _ => false,
        }
    }

    fn is_decided(&self, state: &State, saga: usize, commit: bool) -> bool {
        state.owners[saga]
            .as_ref()
            .and_then(Owner::verdict)
            .is_some_and(|verdict| (*verdict == RawVerdict::Commit) == commit)
    }

    fn follow(&self, state: &mut State, at: usize) -> Option<()> {
        let part = &self.parts[at];
        match state.parts[at].step.next_action(&part.role)? {
            NextAction::Run(Phase::Forward) if part.kind == Kind::Outside => {
                state.parts[at].step.start_call()
            }
            NextAction::Run(Phase::Forward) => return None,
            NextAction::Run(Phase::Then) | NextAction::Finish => {
                self.end(state, at, ForwardResult::Succeeded)
            }
            NextAction::Run(phase) => {
                let is_early = part.role
                    == Role::step(
                        &self.plans[part.saga],
                        part.role.index().unwrap_or(0),
                        VerdictMethods {
                            compensates: true,
                            early: true,
                            completes: true,
                        },
                    );
                let below_stands = self
                    .parts
                    .iter()
                    .zip(&state.parts)
                    .any(|(other, it)| it.has_effect && self.is_below(other, part));
                if !self.is_decided(state, part.saga, phase == Phase::Complete) {
                    state.breach = Some("P2: a step acted on another verdict");
                } else if phase == Phase::Compensate && below_stands && !is_early {
                    state.breach = Some("P3: undone before a step below it");
                }
                let it = &mut state.parts[at];
                (it.has_effect, it.completed) = (
                    it.has_effect && phase == Phase::Complete,
                    phase == Phase::Complete,
                );
                it.step.verdict_carried_out();
            }
            NextAction::Reject(_) => self.end(state, at, REJECTED),
            NextAction::SendVerdictToChild(commit) => {
                state.parts[at].step.verdict_sent_to_child();
                self.with_owner(state, 1, |owner, plan, says| {
                    owner.receive_parent_verdict(plan, commit, NOW(), says)
                });
            }
            NextAction::Announce(signal) => {
                state.parts[at].step.announced();
                self.publish(state, part.saga, signal);
            }
        }
        Some(())
    }

    /// Whether nothing but a lost answer can happen any more.
    fn is_at_rest(&self, state: &State) -> bool {
        let mut moves = Vec::new();
        self.actions(state, &mut moves);
        moves
            .into_iter()
            .all(|each| matches!(each, Move::Finish(_)) || self.next_state(state, each).is_none())
    }

    fn is_all_or_undone(&self, state: &State, guests_too: bool) -> bool {
        let committed = self.is_decided(state, 0, true);
        let parts = self
            .parts
            .iter()
            .zip(&state.parts)
            .filter(|(part, _)| guests_too || part.kind != Kind::Guest);
        parts
            .filter(|(part, _)| state.owners[part.saga].is_some())
            .all(|(part, it)| match committed {
                true => {
                    !it.step.is_open()
                        && (it.completed
                            || !(it.has_effect || it.succeeded)
                            || part.kind == Kind::Parent)
                }
                false => !it.has_effect,
            })
    }
}

impl Model for World {
    type State = State;
    type Action = Move;

    fn init_states(&self) -> Vec<State> {
        let mut parts = vec![Member::default(); self.parts.len()];
        parts[0].step.trigger();
        vec![State {
            owners: vec![owner(&self.plans[0], false), None],
            parts,
            signals: Vec::new(),
            breach: None,
        }]
    }

    fn actions(&self, state: &State, moves: &mut Vec<Move>) {
        moves.extend(
            (0..self.plans.len())
                .map(Move::Deadline)
                .chain((0..state.signals.len()).map(Move::ToOwner)),
        );
        for (at, (part, Member { step, .. })) in self.parts.iter().zip(&state.parts).enumerate() {
            moves.extend(
                (0..state.signals.len())
                    .filter(|&signal| state.signals[signal].0 == part.saga)
                    .map(|signal| Move::ToPart(signal, at)),
            );
            moves.push(Move::Follow(at));
            let runs = if part.kind == Kind::Outside {
                step.is_in_flight()
            } else {
                step.next_action(&part.role) == Some(NextAction::Run(Phase::Forward))
            };
            let is_firm_child = part.saga == 1
                && self.parts[self.find(|part| part.kind == Kind::Parent)]
                    .role
                    .must_succeed();
            let endings = [
                (ForwardResult::Succeeded, part.kind != Kind::Parent),
                (ForwardResult::Spawned, part.kind == Kind::Parent),
                (ForwardResult::Skipped, at == 1),
                (ForwardResult::Waits, part.kind == Kind::Outside),
                (
                    REJECTED,
                    step.may_reject(&part.role)
                        && !is_firm_child
                        && !matches!(part.kind, Kind::Parent | Kind::Guest),
                ),
            ];
            moves.extend(
                endings
                    .into_iter()
                    .filter(|(_, is_possible)| runs && *is_possible)
                    .map(|(ending, _)| Move::End(at, ending)),
            );
            if part.kind == Kind::Outside {
                moves.extend(
                    runs.then_some(Move::Lose(at))
                        .into_iter()
                        .chain((runs || step.awaits_finish()).then_some(Move::Finish(at))),
                );
            }
        }
    }

    fn next_state(&self, before: &State, action: Move) -> Option<State> {
        let mut state = before.clone();
        match action {
            Move::Deadline(saga) => self.with_owner(&mut state, saga, |owner, plan, says| {
                owner.tick(plan, NOW() + DEADLINE, says)
            }),
            Move::ToOwner(signal) => {
                let (saga, signal) = &before.signals[signal];
                if matches!(signal, &Signal::Succeeded { step, .. } if !self.plans[*saga].watched_by_owner().contains(step))
                {
                    return None;
                }
                self.with_owner(&mut state, *saga, |owner, plan, says| {
                    owner.receive(plan, signal, NOW(), says)
                });
            }
            Move::ToPart(signal, at) => {
                let (part, signal, step) = (
                    &self.parts[at],
                    &before.signals[signal].1,
                    &mut state.parts[at].step,
                );
                match signal {
                    Signal::Succeeded { step: 0, .. } if part.kind == Kind::Guest => step.trigger(),
                    // Without the fence, a step that has not started says that it is settled, and remembers nothing.
                    Signal::Verdict {
                        verdict: RawVerdict::Abort(_),
                        ..
                    } if !self.has_fence && *step == Participant::default() => {
                        let settled = (part.saga, Signal::Compensated(part.role.index()?));
                        state.signals.extend(
                            Some(settled).filter(|settled| !before.signals.contains(settled)),
                        );
                    }
                    signal => step.receive(&part.role, signal),
                }
            }
            Move::Follow(at) => self.follow(&mut state, at)?,
            Move::End(at, ending) => self.end(&mut state, at, ending),
            Move::Lose(at) => {
                state.parts[at].has_effect = true;
                state.parts[at].step.call_failed();
            }
            Move::Finish(at) => _ = state.parts[at].step.finish(),
        }
        (state != *before).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn is_settled(state: &State) -> bool {
            state.owners[0].as_ref().is_some_and(Owner::is_settled)
        }
        vec![
            Property::always("P2 and P3 hold at each move", |_, state: &State| {
                state.breach.is_none()
            }),
            Property::always(
                "P3 to P5: a saga that has ended is whole or undone",
                |world: &World, state| !is_settled(state) || world.is_all_or_undone(state, false),
            ),
            // A step that waits past the pivot is waited for, and announced as overdue.
            Property::always("every saga can end", |world: &World, state| {
                !world.is_at_rest(state)
                    || state.parts.iter().any(|it| it.step.awaits_finish())
                    || (is_settled(state) && world.is_all_or_undone(state, true))
            }),
            Property::sometimes("it commits", |world: &World, state| {
                is_settled(state) && world.is_decided(state, 0, true)
            }),
            Property::sometimes("it aborts", |world: &World, state| {
                is_settled(state) && world.is_decided(state, 0, false)
            }),
        ]
    }
}

fn explore(sagas: &[(&str, &str)]) {
    let checker = World::new(sagas).checker().spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn a_chain_keeps_the_promises() {
    explore(&[("A,B:1,C:2", "poe")]);
    explore(&[("A,B:1,C:2", "epo")]);
}

#[test]
fn a_diamond_keeps_the_promises() {
    explore(&[("A,B:1,C:1,D:6", "pppp")]);
}

#[test]
fn a_join_keeps_the_promises() {
    explore(&[("A,B:1,C:3", "ppo")]);
}

#[test]
fn a_pivot_keeps_the_promises() {
    explore(&[("A,B:1!,C:2", "pop")]);
    explore(&[("A,B:1,C:1!", "ppo")]);
}

#[test]
fn a_child_keeps_the_promises() {
    explore(&[("A,B:1,C:2", "pcp"), ("X", "p")]);
    explore(&[("A,B:1", "pc"), ("X,Y:1", "pp")]);
    explore(&[("A,B:1!,C:2", "ppc"), ("X", "p")]);
}

#[test]
fn a_guest_keeps_the_promises() {
    explore(&[("A,B:1", "pog")]);
}

#[test]
fn without_the_fence_a_late_request_breaks_them() {
    let checker = World {
        has_fence: false,
        ..World::new(&[("A,B:1", "pp")])
    }
    .checker()
    .spawn_bfs()
    .join();
    checker.assert_any_discovery("P3 to P5: a saga that has ended is whole or undone");
}
