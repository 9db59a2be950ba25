//! Examples and seeded properties of the wire format, of plans and of tracked sagas.

mod fixtures;
mod plan;
mod tracked;
mod wire;
