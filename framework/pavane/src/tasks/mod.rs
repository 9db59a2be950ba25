//! The loops that a replica runs. Each is a struct that holds only what it uses.

pub(crate) mod audit;
pub(crate) mod calls;
pub(crate) mod committer;
pub(crate) mod consumer;
pub(crate) mod election;
pub(crate) mod inquiry;
pub(crate) mod journal;
pub(crate) mod monitor;
pub(crate) mod overtake;
pub(crate) mod peers;
pub(crate) mod publisher;
pub(crate) mod relay;
pub(crate) mod scheduler;
pub(crate) mod subscription;
pub(crate) mod views;
