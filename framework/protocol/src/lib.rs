//! Pavane's wire format and saga state machines.
//!
//! A saga is a [`Plan`] of steps that run in different services. The service of the first step
//! keeps an [`Owner`], which makes the saga's one verdict. Each step keeps a [`Participant`], which
//! decides when it runs, completes and compensates. They coordinate by [`Signal`]s, each of which
//! travels as an event in an [`Envelope`].
//!
//! Nothing here does I/O or reads a clock. The state machines are told the time, and return what
//! their caller has to do:
//!
//! ```
//! use std::time::Duration;
//!
//! use pavane_protocol::{Owner, Plan, RawVerdict, Signal, StepSet, Timestamp};
//!
//! let plan: Plan = "Place,Charge:1".parse()?;
//! let now = Timestamp::default();
//! let is_child = false;
//! let mut owner = Owner::new(&plan, is_child, None, Duration::from_secs(60), now);
//!
//! let charged = Signal::Succeeded { step: 1, skipped: false, completing: StepSet::EMPTY };
//! let mut to_publish = Vec::new();
//! owner.receive(&plan, &charged, now, &mut to_publish);
//!
//! assert_eq!(owner.verdict(), Some(&RawVerdict::Commit));
//! # Ok::<(), pavane_protocol::PlanError>(())
//! ```
//!
//! Services use the `pavane` crate, which drives these state machines. This crate's API may change
//! in any release.

#![warn(missing_docs)]

mod causal_order;
mod command;
mod duration;
mod envelope;
pub mod handler_name;
mod id;
mod json;
mod json_tree;
mod manifest;
mod mask;
mod notice;
mod owner;
mod participant;
mod path;
mod payload;
mod phase;
mod plan;
mod report;
mod signal;
mod step_set;
pub mod stored;
mod time;
mod topic;
mod trace;
mod tracked;
mod verdict;
mod wire;

pub use causal_order::causal_order;
pub use command::{Action, OperatorCommand, Precondition, Resolution, Target, parked_job};
pub use duration::{DurationError, parse_duration, parse_time_limit};
pub use envelope::{EmittingEntity, Envelope, SagaRef};
pub use id::{
    EventId, IdError, MAX_ID_BYTES, Name, RunId, Version, check_event_name, check_id, check_token,
};
pub use json::Json;
pub use json_tree::JsonTree;
pub use manifest::{Contract, EventShape, HandlerInfo, HandlerKind, Manifest};
pub use mask::MASK;
pub use notice::{ActionTaken, HandlerFailure, Intervention, Notice};
pub use owner::{Cancellation, Owner, OwnerOutput};
pub use participant::{Finish, ForwardResult, NextAction, Participant, Role, VerdictMethods};
pub use path::{escaped, saga_path};
pub use payload::{Payload, is_same_field};
pub use phase::Phase;
pub use plan::{MAX_STEPS, Plan, PlanError, PlanStep, Spanned, StepDraft};
pub use report::{SagaReport, StepProgress, StepReport};
pub use signal::{Signal, StepOutcome};
pub use step_set::{StepIndex, StepSet};
pub use time::Timestamp;
pub use topic::Topic;
pub use trace::Trace;
pub use tracked::{Status, StepState, TrackedSaga};
pub use verdict::{Cause, RawVerdict, VerdictKind};
pub use wire::{WireError, decode_attribute, encode_attribute, needs_newer_release};
