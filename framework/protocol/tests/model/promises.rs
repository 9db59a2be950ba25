//! What must hold in every state, and what must be reachable.

use pavane_protocol::VerdictKind;
use stateright::{Model, Property};

use crate::moves::Move;
use crate::world::{Kind, ROOT, State, World};

pub const ALL_OR_UNDONE: &str = "P3 to P5: a settled saga is completed or compensated in full";

pub fn properties() -> Vec<Property<World>> {
    vec![
        Property::always("P2 and P3 hold at each move", |_, state: &State| {
            state.breach.is_none()
        }),
        Property::always(ALL_OR_UNDONE, is_all_or_undone),
        Property::always("every saga can settle", is_not_stuck),
        Property::sometimes("the saga commits", |_, state: &State| {
            state.is_settled() && state.verdict(ROOT) == Some(VerdictKind::Commit)
        }),
        Property::sometimes("the saga aborts", |_, state: &State| {
            state.is_settled() && state.verdict(ROOT) == Some(VerdictKind::Abort)
        }),
    ]
}

/// The owner does not wait for guests, so they may still have work when the saga is settled.
fn is_all_or_undone(world: &World, state: &State) -> bool {
    if !state.is_settled() {
        return true;
    }
    (0..world.handlers.len())
        .filter(|&handler| world.handlers[handler].kind != Kind::Guest)
        .all(|handler| has_carried_out_verdict(world, state, handler))
}

/// Once nothing more can happen, the saga is settled and its guests are done too.
fn is_not_stuck(world: &World, state: &State) -> bool {
    if !is_at_rest(world, state) {
        return true;
    }
    // A step that waits past the pivot is waited for without end, and is reported as overdue.
    let mut handlers = state.handlers.iter();
    if handlers.any(|handler| handler.participant.awaits_finish()) {
        return true;
    }
    state.is_settled()
        && (0..world.handlers.len()).all(|handler| has_carried_out_verdict(world, state, handler))
}

/// Whether no move changes the state, except a `finish`, which may never come.
fn is_at_rest(world: &World, state: &State) -> bool {
    world
        .possible_moves(state)
        .into_iter()
        .filter(|action| !matches!(action, Move::Finish { .. }))
        .all(|action| world.next_state(state, action).is_none())
}

fn has_carried_out_verdict(world: &World, state: &State, handler: usize) -> bool {
    let spec = &world.handlers[handler];
    let actual = &state.handlers[handler];
    let has_saga_started = state.owners[spec.saga].is_some();
    if !has_saga_started {
        return true;
    }
    if state.verdict(ROOT) != Some(VerdictKind::Commit) {
        return !actual.has_effect;
    }

    let owes_completion = spec.kind != Kind::Parent && (actual.has_effect || actual.has_succeeded);
    !actual.participant.is_open() && (actual.has_completed || !owes_completion)
}
