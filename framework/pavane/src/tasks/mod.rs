//! The loops that a replica runs. Each is a struct whose fields are the handles that it uses.
//!
//! On every replica, started by `replica/start.rs`:
//!
//! | Task | Job |
//! |---|---|
//! | [`consumer`] | Takes events from NATS into turns, and acknowledges them |
//! | [`committer`] | Gathers inputs into turns, and commits them |
//! | [`dispatch`] | Does what follows from a commit |
//! | [`calls`], [`call_queue`] | Make outside calls, and wake the jobs that wait for room |
//! | [`election`] | Renews the replica's place in the roster, and takes the lease when it is free |
//! | [`peer_listener`], [`inquiry`], [`vitals`] | Hear the other replicas, and answer tools |
//! | [`monitor`], [`backlog`] | Look for stalls, and for too much waiting work |
//! | [`declare`] | Records the service's handlers, and publishes its manifest |
//! | [`joined_commits`] | Notices when callers commit transactions that turns have joined |
//!
//! On the leader alone, started by `replica/leader.rs`:
//!
//! | Task | Job |
//! |---|---|
//! | [`relay`], [`journal`], [`publisher`] | Copy outbox rows to the journal, and publish their events |
//! | [`scheduler`] | Hands records that are due to turns |
//! | [`audit`] | Notices what the stream has lost, and repairs it |
//! | [`views`] | Keeps views up with the stream |
//! | [`overtake`] | Lets live sagas overtake a backlog of expired ones |

pub(crate) mod audit;
pub(crate) mod backlog;
pub(crate) mod call_queue;
pub(crate) mod calls;
pub(crate) mod committer;
pub(crate) mod consumer;
pub(crate) mod declare;
pub(crate) mod dispatch;
pub(crate) mod election;
pub(crate) mod inquiry;
pub(crate) mod joined_commits;
pub(crate) mod journal;
pub(crate) mod monitor;
pub(crate) mod overtake;
pub(crate) mod peer_listener;
pub(crate) mod publisher;
pub(crate) mod relay;
pub(crate) mod scheduler;
pub(crate) mod views;
pub(crate) mod vitals;
