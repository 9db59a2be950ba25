//! What the tasks of a replica share. Each handle has one job, and a task is given only those that it uses.

pub(crate) mod admission;
pub(crate) mod consent;
pub(crate) mod durable;
pub(crate) mod gate;
pub(crate) mod joined;
pub(crate) mod reads;
pub(crate) mod stalls;
