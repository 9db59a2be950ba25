//! All that can happen next in a state, and what it does to the state.

use pavane_protocol::{
    Cause, ForwardResult, NextAction, Owner, OwnerOutput, Participant, Phase, Plan, Signal,
    VerdictKind,
};

use crate::world::{CHILD, DEADLINE, Kind, Published, State, World, now};

/// The cause makes no difference to the state machines, so one stands for all.
const REJECTED: ForwardResult = ForwardResult::Rejected(Cause::Parent);
/// Only this handler may skip, which keeps the number of states down.
const SKIPPING_HANDLER: usize = 1;

/// One thing that happens. Its fields are positions in the lists of [`World`] and [`State`].
#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    PassDeadline {
        saga: usize,
    },
    DeliverToOwner {
        signal: usize,
    },
    DeliverToHandler {
        signal: usize,
        handler: usize,
    },
    /// The handler does what its state machine asks for.
    DoNextAction {
        handler: usize,
    },
    /// The handler's forward method returns.
    EndForward {
        handler: usize,
        result: ForwardResult,
    },
    /// An outside call has its effect, but its answer is lost.
    LoseAnswer {
        handler: usize,
    },
    /// A result is given to the handler from outside.
    Finish {
        handler: usize,
    },
}

impl World {
    pub fn possible_moves(&self, state: &State) -> Vec<Move> {
        let mut moves = Vec::new();
        for saga in 0..self.plans.len() {
            moves.push(Move::PassDeadline { saga });
        }
        for signal in 0..state.published.len() {
            moves.push(Move::DeliverToOwner { signal });
        }
        for handler in 0..self.handlers.len() {
            self.add_handler_moves(state, handler, &mut moves);
        }
        moves
    }

    fn add_handler_moves(&self, state: &State, handler: usize, moves: &mut Vec<Move>) {
        let spec = &self.handlers[handler];
        let participant = &state.handlers[handler].participant;

        for (signal, published) in state.published.iter().enumerate() {
            if published.saga == spec.saga {
                moves.push(Move::DeliverToHandler { signal, handler });
            }
        }
        moves.push(Move::DoNextAction { handler });

        let is_outside = spec.kind == Kind::Outside;
        let is_running = if is_outside {
            participant.is_in_flight()
        } else {
            participant.next_action(&spec.role) == Some(NextAction::Run(Phase::Forward))
        };
        if is_running {
            for result in self.possible_results(handler, participant) {
                moves.push(Move::EndForward { handler, result });
            }
        }
        if is_outside && is_running {
            moves.push(Move::LoseAnswer { handler });
        }
        if is_outside && (is_running || participant.awaits_finish()) {
            moves.push(Move::Finish { handler });
        }
    }

    fn possible_results(&self, handler: usize, participant: &Participant) -> Vec<ForwardResult> {
        let spec = &self.handlers[handler];
        let mut results = match spec.kind {
            Kind::Parent => vec![ForwardResult::Spawned],
            Kind::Outside => vec![ForwardResult::Succeeded, ForwardResult::Waits],
            Kind::Plain | Kind::Early | Kind::Guest => vec![ForwardResult::Succeeded],
        };
        if handler == SKIPPING_HANDLER {
            results.push(ForwardResult::Skipped);
        }

        let has_rejection = !matches!(spec.kind, Kind::Parent | Kind::Guest);
        let is_irrevocable = spec.saga == CHILD && self.is_child_irrevocable();
        if has_rejection && !is_irrevocable && participant.may_reject_now(&spec.role) {
            results.push(REJECTED);
        }
        results
    }

    pub fn make_move(&self, state: &mut State, action: Move) {
        match action {
            Move::PassDeadline { saga } => {
                self.drive_owner(state, saga, |owner, plan, outputs| {
                    owner.tick(plan, now() + DEADLINE, outputs);
                });
            }
            Move::DeliverToOwner { signal } => {
                let published = state.published[signal].clone();
                self.deliver_to_owner(state, &published);
            }
            Move::DeliverToHandler { signal, handler } => {
                let signal = state.published[signal].signal.clone();
                self.deliver_to_handler(state, handler, &signal);
            }
            Move::DoNextAction { handler } => self.do_next_action(state, handler),
            Move::EndForward { handler, result } => self.end_forward(state, handler, result),
            Move::LoseAnswer { handler } => {
                state.handlers[handler].has_effect = true;
                state.participant(handler).call_failed();
            }
            Move::Finish { handler } => {
                state.participant(handler).finish();
            }
        }
    }

    fn deliver_to_owner(&self, state: &mut State, Published { saga, signal }: &Published) {
        // An owner does not subscribe to the successes of all steps.
        if let Signal::Succeeded { step, .. } = signal
            && !self.plans[*saga].watched_by_owner().contains(*step)
        {
            return;
        }
        self.drive_owner(state, *saga, |owner, plan, outputs| {
            owner.receive(plan, signal, now(), outputs);
        });
    }

    fn deliver_to_handler(&self, state: &mut State, handler: usize, signal: &Signal) {
        let spec = &self.handlers[handler];
        let participant = state.participant(handler);
        let knows_nothing = *participant == Participant::default();

        if spec.kind == Kind::Guest && matches!(signal, Signal::Succeeded { step: 0, .. }) {
            participant.trigger();
        } else if !self.has_fence && knows_nothing && signal.name() == Signal::ABORTED {
            // Without the fence, the step announces that it is settled, and remembers nothing.
            let settled = Published {
                saga: spec.saga,
                signal: Signal::Compensated(spec.role.index().unwrap()),
            };
            if !state.published.contains(&settled) {
                state.published.push(settled);
            }
        } else {
            participant.receive(&spec.role, signal);
        }
    }

    fn do_next_action(&self, state: &mut State, handler: usize) {
        let spec = &self.handlers[handler];
        let Some(action) = state.participant(handler).next_action(&spec.role) else {
            return;
        };
        match action {
            // For the other kinds, running and returning are the one move `EndForward`.
            NextAction::Run(Phase::Forward) => {
                if spec.kind == Kind::Outside {
                    state.participant(handler).start_call();
                }
            }
            NextAction::Run(Phase::Then) | NextAction::Finish => {
                self.end_forward(state, handler, ForwardResult::Succeeded);
            }
            NextAction::Run(Phase::Complete) => self.complete(state, handler),
            NextAction::Run(Phase::Compensate) => self.compensate(state, handler),
            NextAction::Reject(_) => self.end_forward(state, handler, REJECTED),
            NextAction::SendVerdictToChild(verdict) => {
                state.participant(handler).verdict_sent_to_child();
                self.drive_owner(state, CHILD, |owner, plan, outputs| {
                    owner.receive_parent_verdict(plan, verdict, now(), outputs);
                });
            }
            NextAction::Announce(signal) => {
                state.participant(handler).announced();
                publish(state, spec.saga, signal);
            }
        }
    }

    fn end_forward(&self, state: &mut State, handler: usize, result: ForwardResult) {
        let spec = &self.handlers[handler];
        state.handlers[handler].has_succeeded = result == ForwardResult::Succeeded;
        // The effects of a parent are those of its child saga's steps.
        if spec.kind != Kind::Parent
            && matches!(result, ForwardResult::Succeeded | ForwardResult::Waits)
        {
            state.handlers[handler].has_effect = true;
        }
        if result == ForwardResult::Spawned {
            self.start_saga(state, CHILD);
        }
        if let Some(signal) = state.participant(handler).end_forward(&spec.role, result) {
            publish(state, spec.saga, signal);
        }
    }

    fn complete(&self, state: &mut State, handler: usize) {
        if state.verdict(self.handlers[handler].saga) != Some(VerdictKind::Commit) {
            state.breach = Some("P2: a step completed without a commit");
        }
        state.handlers[handler].has_completed = true;
        state.participant(handler).verdict_carried_out();
    }

    fn compensate(&self, state: &mut State, handler: usize) {
        let spec = &self.handlers[handler];
        if state.verdict(spec.saga) != Some(VerdictKind::Abort) {
            state.breach = Some("P2: a step compensated without an abort");
        } else if spec.kind != Kind::Early && self.has_effect_downstream(state, handler) {
            state.breach = Some("P3: a step compensated before a step downstream");
        }
        state.handlers[handler].has_effect = false;
        state.handlers[handler].has_completed = false;
        state.participant(handler).verdict_carried_out();
    }

    fn has_effect_downstream(&self, state: &State, handler: usize) -> bool {
        let spec = &self.handlers[handler];
        let Some(step) = spec.role.index() else {
            return false;
        };
        let downstream = self.plans[spec.saga].descendants(step);
        for (other, other_state) in self.handlers.iter().zip(&state.handlers) {
            let is_downstream = other.saga == spec.saga
                && other
                    .role
                    .index()
                    .is_some_and(|index| downstream.contains(index));
            if is_downstream && other_state.has_effect {
                return true;
            }
        }
        false
    }

    /// Calls the owner of a saga, if that saga has started, and passes its outputs on.
    fn drive_owner(
        &self,
        state: &mut State,
        saga: usize,
        call: impl FnOnce(&mut Owner, &Plan, &mut Vec<OwnerOutput>),
    ) {
        let Some(owner) = &mut state.owners[saga] else {
            return;
        };
        let mut outputs = Vec::new();
        call(owner, &self.plans[saga], &mut outputs);

        for output in outputs {
            if saga == CHILD {
                self.tell_parent(state, &output);
            }
            if let OwnerOutput::Signal(signal) = output {
                publish(state, saga, signal);
            }
        }
    }

    /// A child's owner and its parent's step share a store, so this is part of the same move.
    fn tell_parent(&self, state: &mut State, output: &OwnerOutput) {
        let parent = self.parent();
        match output {
            OwnerOutput::Ready => state.participant(parent).child_ready(),
            OwnerOutput::Signal(Signal::Settled(_)) => state.participant(parent).child_settled(),
            OwnerOutput::Signal(signal) => {
                if signal.name() == Signal::ABORTED && state.participant(parent).is_open() {
                    self.end_forward(state, parent, REJECTED);
                }
            }
        }
    }
}

fn publish(state: &mut State, saga: usize, signal: Signal) {
    let is_verdict = |signal: &Signal| matches!(signal, Signal::Verdict { .. });
    let mut earlier = state.published.iter().filter(|other| other.saga == saga);
    if is_verdict(&signal) && earlier.any(|other| is_verdict(&other.signal)) {
        state.breach = Some("P2: two verdicts");
    }

    // These signals only inform, and no verdict or compensation depends on them. Leaving them out
    // keeps the number of states down.
    if matches!(
        signal,
        Signal::Waiting { .. } | Signal::Overdue(_) | Signal::Settled(_)
    ) {
        return;
    }
    state.published.push(Published { saga, signal });
    state
        .published
        .sort_by_cached_key(|published| format!("{published:?}"));
}
