//! Explores every order of a saga's signals through the real state machines.
//!
//! A published signal stays deliverable to everyone for ever, which covers any order, delay and
//! duplication. A deadline may pass at any moment. Each step may succeed, skip, reject, wait or
//! lose its answer, as its kind allows. P2 to P5 are the promises in `docs/promises.md`.

mod moves;
mod promises;
mod world;

use stateright::{Checker, Model};

use self::world::Kind::{Early, Guest, Outside, Parent, Plain};
use self::world::World;

/// Checks every property in every state. The number of states is pinned, so that a change which
/// makes the check explore less does not go unnoticed.
#[track_caller]
fn explore(world: World, expected_states: usize) {
    let checker = world.checker().spawn_dfs().join();
    checker.assert_properties();
    assert_eq!(checker.unique_state_count(), expected_states);
}

#[test]
fn a_chain_keeps_the_promises() {
    explore(World::new("A,B:1,C:2", &[Plain, Outside, Early]), 4842);
    explore(World::new("A,B:1,C:2", &[Early, Plain, Outside]), 5005);
}

#[test]
fn a_diamond_keeps_the_promises() {
    explore(World::new("A,B:1,C:1,D:6", &[Plain; 4]), 26064);
}

#[test]
fn a_join_keeps_the_promises() {
    explore(World::new("A,B:1,C:3", &[Plain, Plain, Outside]), 6676);
}

#[test]
fn a_pivot_keeps_the_promises() {
    explore(World::new("A,B:1!,C:2", &[Plain, Outside, Plain]), 2967);
    explore(World::new("A,B:1,C:1!", &[Plain, Plain, Outside]), 4162);
}

#[test]
fn a_child_keeps_the_promises() {
    let in_the_middle = World::new("A,B:1,C:2", &[Plain, Parent, Plain]);
    explore(in_the_middle.with_saga("X", &[Plain]), 2894);

    let at_the_end = World::new("A,B:1", &[Plain, Parent]);
    explore(at_the_end.with_saga("X,Y:1", &[Plain, Plain]), 3586);

    let past_the_pivot = World::new("A,B:1!,C:2", &[Plain, Plain, Parent]);
    explore(past_the_pivot.with_saga("X", &[Plain]), 1191);
}

#[test]
fn a_guest_keeps_the_promises() {
    explore(World::new("A,B:1", &[Plain, Outside, Guest]), 5562);
}

#[test]
fn without_the_fence_a_late_request_breaks_the_promises() {
    let mut world = World::new("A,B:1", &[Plain, Plain]);
    world.has_fence = false;

    let checker = world.checker().spawn_bfs().join();
    checker.assert_any_discovery(promises::ALL_OR_UNDONE);
}
