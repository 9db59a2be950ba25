//! Pavane's wire format and saga state machines.
//!
//! Nothing here does I/O or reads a clock: the machines are told the time, and answer with what to do.
//! Services use the `pavane` crate, which drives them. This one may change in any release.

#![warn(missing_docs)]

mod command;
mod draft;
mod duration;
mod envelope;
mod id;
mod json;
mod json_tree;
mod manifest;
mod mask;
mod notice;
mod owner;
mod path;
mod plan;
mod report;
mod signal;
mod step;
mod step_set;
pub mod stored;
mod time;
mod trace;
mod track;
mod wire;

pub use command::{Action, OperatorCommand, Precondition, Resolution, Target, parked_job};
pub use draft::{Spanned, StepDraft};
pub use duration::{DurationError, parse_duration, parse_time_limit};
pub use envelope::{EmittingEntity, Envelope, Payload, SagaRef};
pub use id::{
    EventId, IdError, MAX_ID_BYTES, Name, RunId, Version, check_event_name, check_id, check_token,
};
pub use json::Json;
pub use json_tree::JsonTree;
pub use manifest::{Contract, EventShape, HandlerInfo, HandlerKind, Manifest};
pub use mask::{MASK, is_same_field};
pub use notice::{ActionTaken, HandlerFailure, Intervention, Notice};
pub use owner::{Cancellation, Owner, OwnerOutput};
pub use path::{escaped, saga_path};
pub use plan::{MAX_STEPS, Plan, PlanError, PlanStep};
pub use report::{SagaReport, StepProgress, StepReport};
pub use signal::{Cause, RawVerdict, Signal, StepOutcome, Topic, VerdictKind};
pub use step::{Finish, ForwardResult, NextAction, Participant, Phase, Role, VerdictMethods};
pub use step_set::{StepIndex, StepSet};
pub use time::Timestamp;
pub use trace::Trace;
pub use track::{Status, StepState, TrackedSaga, causal_order};
pub use wire::{WireError, decode_attribute, encode_attribute, needs_newer_release};
