//! What the tasks of a replica share.
//!
//! Each handle has one job. A task is given the handles that it uses, so its fields say all that it
//! may touch. No handle knows of any task.

pub(crate) mod admission;
pub(crate) mod consent;
pub(crate) mod database;
pub(crate) mod durability;
pub(crate) mod facts;
pub(crate) mod handover;
pub(crate) mod health;
pub(crate) mod history;
pub(crate) mod joined;
pub(crate) mod lifecycle;
pub(crate) mod membership;
pub(crate) mod outbox;
pub(crate) mod parked;
pub(crate) mod peers;
pub(crate) mod reads;
pub(crate) mod relay_health;
pub(crate) mod saga_watch;
pub(crate) mod stalls;
pub(crate) mod subscriptions;
pub(crate) mod supervisor;
pub(crate) mod timers;
pub(crate) mod turns;
pub(crate) mod verification;
pub(crate) mod watchers;
