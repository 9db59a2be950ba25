//! All that a service stores: one type for each kind of record, its key, and its format.
//!
//! A store has a table of records and an outbox. The first byte of a record's key, its
//! [`Tag`](key::Tag), says what kind of record it is:
//!
//! | Tag | Record | Holds |
//! |---|---|---|
//! | `o` | [`SagaRecord`] | A saga, at its owner |
//! | `n` | [`OpenSaga`] | An index of the sagas that have been open for a while |
//! | `r` | [`RetiredRun`] | An aborted run whose id has been started again |
//! | `s`, `i`, `t` | [`Work`] | A step or guest, a reaction or dead letter, and a timer |
//! | `p` | [`WorkKey`] | An index of the work that is parked |
//! | `e` | JSON | A user's entity |
//! | `a` | [`UpdateAnswer`] | The first answer to a request that has an id |
//! | `v` | [`ViewState`], [`ViewInbox`], JSON | A view's position, its inbox and its entities |
//! | `m`, `l` | Various | Single records of the service, and of this copy of its store |
//!
//! A record may have a *due* time, at which the scheduler hands it to a turn. Retries, deadlines,
//! timers, claims and expiry all work that way.
//!
//! Each commit also writes one outbox [`Row`], which repeats its changes and holds its events.

mod answer;
mod dead_letter;
pub(crate) mod format;
pub(crate) mod key;
mod lock_plan;
mod meta;
mod origin;
mod records;
mod row;
mod saga;
mod view;
mod work;

pub(crate) use self::answer::UpdateAnswer;
pub(crate) use self::dead_letter::DeadLetter;
pub(crate) use self::format::{decode, encode, pack, unpack};
pub(crate) use self::key::RecordKey;
pub(crate) use self::lock_plan::LockPlan;
pub(crate) use self::meta::{ReplayRequest, ReplayRequests, watermark_key};
pub(crate) use self::origin::Origin;
pub(crate) use self::records::{Logged, Records, Written};
pub(crate) use self::row::{Redo, RedoCall, Replay, Row};
pub(crate) use self::saga::{OpenSaga, RetiredRun, SagaKey, SagaRecord};
pub(crate) use self::view::{Generation, ViewInbox, ViewState};
pub(crate) use self::work::{
    Claim, ClaimToken, Job, JobState, Obligations, ResultKind, StepResult, Work, WorkKey, built_in,
};
