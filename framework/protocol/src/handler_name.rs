//! The names of handlers.
//!
//! Stored records and operator commands refer to a handler by its name. So a name is made of wire
//! names, never of Rust's, and its form must not change.

use compact_str::format_compact;

use crate::Name;

const TIMER_PREFIX: &str = "timer:";

/// The handler of a step, such as `checkout.Reserve`.
pub fn step(kind: &str, step: &str) -> Name {
    let mut name = Name::from(kind);
    name.push('.');
    name.push_str(step);
    name
}

/// A guest of a saga, such as `checkout:orders.placed`.
pub fn guest(kind: &str, guest: &str) -> Name {
    format_compact!("{kind}:{guest}")
}

/// A reaction to an event, such as `on:orders.placed`.
pub fn reaction(reaction: &str) -> Name {
    format_compact!("on:{reaction}")
}

/// A handler of a view, such as `sales:orders.placed`.
pub fn in_view(view: &str, handler: &str) -> Name {
    format_compact!("{view}:{handler}")
}

/// The handler of the timers that carry this event, such as `timer:cart.expired`.
pub fn timer(event: &str) -> Name {
    Name::from(TIMER_PREFIX) + event
}

/// Whether the name was made by [`timer`].
pub fn is_timer(handler: &str) -> bool {
    handler.starts_with(TIMER_PREFIX)
}
