//! The sagas that are modelled, and the state that the checker explores.

use std::time::Duration;

use pavane_protocol::{
    Owner, Participant, Plan, RawVerdict, Role, Signal, Timestamp, VerdictKind, VerdictMethods,
};
use stateright::{Model, Property};

use crate::moves::Move;
use crate::promises;

/// The position of the saga that a caller starts.
pub const ROOT: usize = 0;
/// The position of the saga that a step of the kind [`Kind::Parent`] starts.
pub const CHILD: usize = 1;
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Time stands still in the model, except for the move in which a deadline passes.
pub fn now() -> Timestamp {
    Timestamp::default()
}

/// How a handler behaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It runs inside a transaction.
    Plain,
    /// It is plain, and compensates without waiting for the steps downstream.
    Early,
    /// It makes an outside call, which may lose its answer or wait for a `finish`.
    Outside,
    /// It starts the child saga.
    Parent,
    /// It is outside the plan, and reacts to the first step's success.
    Guest,
}

/// A step or guest of one of the sagas.
pub struct Handler {
    pub saga: usize,
    pub role: Role,
    pub kind: Kind,
}

/// What stays the same in every state.
pub struct World {
    pub plans: Vec<Plan>,
    pub handlers: Vec<Handler>,
    /// Whether a step that has not started remembers an abort, as the protocol demands.
    pub has_fence: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct HandlerState {
    pub participant: Participant,
    /// Whether its work stands in the outside world. The participant may not know this.
    pub has_effect: bool,
    pub has_succeeded: bool,
    pub has_completed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Published {
    pub saga: usize,
    pub signal: Signal,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    /// The owner of each saga, once that saga has started.
    pub owners: [Option<Owner>; 2],
    /// In the order of [`World::handlers`].
    pub handlers: Vec<HandlerState>,
    /// This is kept sorted, so that the order of publishing does not make a different state.
    pub published: Vec<Published>,
    /// The promise that a move has broken.
    pub breach: Option<&'static str>,
}

impl State {
    pub fn verdict(&self, saga: usize) -> Option<VerdictKind> {
        self.owners[saga].as_ref()?.verdict().map(RawVerdict::kind)
    }

    pub fn is_settled(&self) -> bool {
        self.owners[ROOT].as_ref().is_some_and(Owner::is_settled)
    }

    pub fn participant(&mut self, handler: usize) -> &mut Participant {
        &mut self.handlers[handler].participant
    }
}

impl World {
    /// A world of one saga. `kinds` has the kind of each step of the plan, and then any guests.
    pub fn new(plan: &str, kinds: &[Kind]) -> Self {
        let empty = Self {
            plans: Vec::new(),
            handlers: Vec::new(),
            has_fence: true,
        };
        empty.with_saga(plan, kinds)
    }

    /// Adds a saga. The second one is the child.
    pub fn with_saga(mut self, plan: &str, kinds: &[Kind]) -> Self {
        let plan: Plan = plan.parse().unwrap();
        let saga = self.plans.len();
        for (index, &kind) in (0..).zip(kinds) {
            let methods = VerdictMethods {
                compensates: plan.pivot() != Some(index) && kind != Kind::Parent,
                early: kind == Kind::Early,
                completes: kind != Kind::Parent,
            };
            let role = match kind {
                Kind::Guest => Role::guest(methods),
                _ => Role::step(&plan, index, methods),
            };
            self.handlers.push(Handler { saga, role, kind });
        }
        self.plans.push(plan);
        self
    }

    /// The handler that starts the child saga.
    pub fn parent(&self) -> usize {
        let mut handlers = self.handlers.iter();
        handlers
            .position(|handler| handler.kind == Kind::Parent)
            .unwrap()
    }

    /// Whether the child saga runs past its parent's point of no return.
    pub fn is_child_irrevocable(&self) -> bool {
        self.handlers[self.parent()].role.must_succeed()
    }

    /// Gives a saga its owner, and triggers its first step.
    pub fn start_saga(&self, state: &mut State, saga: usize) {
        let is_child = saga == CHILD;
        let mut plan = self.plans[saga].clone();
        if is_child && self.is_child_irrevocable() {
            plan = plan.to_irrevocable();
        }
        let deadline = Some(now() + DEADLINE);
        state.owners[saga] = Some(Owner::new(&plan, is_child, deadline, Duration::MAX, now()));

        let first_step = self
            .handlers
            .iter()
            .position(|handler| handler.saga == saga);
        state.participant(first_step.unwrap()).trigger();
    }
}

impl Model for World {
    type State = State;
    type Action = Move;

    fn init_states(&self) -> Vec<State> {
        let mut state = State {
            owners: [None, None],
            handlers: vec![HandlerState::default(); self.handlers.len()],
            published: Vec::new(),
            breach: None,
        };
        self.start_saga(&mut state, ROOT);
        vec![state]
    }

    fn actions(&self, state: &State, moves: &mut Vec<Move>) {
        moves.extend(self.possible_moves(state));
    }

    fn next_state(&self, before: &State, action: Move) -> Option<State> {
        let mut after = before.clone();
        self.make_move(&mut after, action);
        if after == *before {
            return None;
        }
        Some(after)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        promises::properties()
    }
}
