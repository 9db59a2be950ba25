//! The requests that a turn answers, and the type of each one's reply.

use std::sync::Arc;

use pavane_protocol::{
    Cancellation, Cause, Finish, Json, Name, Payload, RunId, SagaRef, Trace, Version,
};

pub(crate) use crate::handler::requests::{FinishStep, StartSaga};
use crate::record::key::Key;
use crate::record::{ClaimToken, RecordKey, SagaKey, SagaRecord, UpdateAnswer, Work, WorkKey};
use crate::{Context, Result};
use pavane_events::dynamic::SagaDefinition;

/// Any command, as it waits in a queue.
#[derive(Clone)]
pub(crate) enum Command {
    Start(StartSaga),
    Cancel(CancelSaga),
    Finish(FinishStep),
    JoinAsGuest(JoinAsGuest),
    Update(Update),
    RenewClaim(RenewClaim),
}

/// Any reply. A sender never sees this, but only the [`TypedCommand::Reply`] of its command.
#[derive(Clone, Debug)]
pub(crate) enum Reply {
    /// For an input that is no command.
    None,
    Started(Started),
    Cancelled(Cancellation),
    Finished(Finish),
    Updated(UpdateReply),
    Renewed(ClaimStatus),
}

/// Ties a command to the type of its reply.
pub(crate) trait TypedCommand: Send + 'static {
    type Reply;

    fn into_command(self) -> Command;

    fn unwrap_reply(reply: Reply) -> Self::Reply;
}

macro_rules! typed_command {
    ($command:ty as Command::$sent:ident => $reply:ty as Reply::$answered:ident) => {
        impl TypedCommand for $command {
            type Reply = $reply;

            fn into_command(self) -> Command {
                Command::$sent(self)
            }

            fn unwrap_reply(reply: Reply) -> $reply {
                match reply {
                    Reply::$answered(reply) => reply,
                    other => unreachable!("{} was answered with {other:?}", stringify!($command)),
                }
            }
        }
    };
}

typed_command!(StartSaga as Command::Start => Started as Reply::Started);
typed_command!(CancelSaga as Command::Cancel => Cancellation as Reply::Cancelled);
typed_command!(FinishStep as Command::Finish => Finish as Reply::Finished);
typed_command!(JoinAsGuest as Command::JoinAsGuest => Finish as Reply::Finished);
typed_command!(Update as Command::Update => UpdateReply as Reply::Updated);
typed_command!(RenewClaim as Command::RenewClaim => ClaimStatus as Reply::Renewed);

impl Command {
    /// Whether the sender acts on the reply in a way that cannot be taken back. Such a reply is
    /// given only once no loss of the store can make it untrue.
    pub fn needs_durable_reply(&self) -> bool {
        matches!(
            self,
            Self::Cancel(_) | Self::Finish(_) | Self::JoinAsGuest(_)
        )
    }

    /// Adds the records that have to be loaded before it is applied.
    pub(super) fn add_keys(&self, keys: &mut Vec<Key>) {
        match self {
            Self::Start(start) => keys.push(start.key().untyped()),
            Self::Cancel(cancel) => keys.push(cancel.key().untyped()),
            Self::Finish(finish) => keys.push(finish.key().untyped()),
            Self::JoinAsGuest(join) => keys.push(join.key().untyped()),
            Self::RenewClaim(renew) => keys.push(renew.key.untyped()),
            Self::Update(update) => {
                if let Some(entity) = &update.entity {
                    keys.push(entity.key.clone());
                }
                if let Some(answer_key) = &update.answer_key {
                    keys.push(answer_key.untyped());
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Started {
    pub run: RunId,
    /// It is false if the saga had been started before.
    pub is_new: bool,
}

/// Asks the owner to abort a saga.
#[derive(Clone)]
pub(crate) struct CancelSaga {
    pub saga: SagaDefinition,
    pub id: Name,
    pub cause: Cause,
}

impl CancelSaga {
    pub fn key(&self) -> SagaKey {
        SagaRecord::key(self.saga.kind(), &self.id)
    }
}

/// Records that a guest has already done its forward work, outside Pavane.
#[derive(Clone)]
pub(crate) struct JoinAsGuest {
    pub handler: Name,
    pub saga: SagaRef,
    /// What the guest's completion or compensation is given.
    pub event: Payload,
}

impl JoinAsGuest {
    pub fn key(&self) -> WorkKey {
        Work::step_key(self.saga.run, &self.handler)
    }
}

/// Runs a caller's closure, which may change one entity and emit events.
#[derive(Clone)]
pub(crate) struct Update {
    pub entity: Option<UpdatedEntity>,
    /// If the request has an id: where its answer is kept.
    pub answer_key: Option<RecordKey<UpdateAnswer>>,
    pub trace: Trace,
    pub closure: UpdateClosure,
}

pub(crate) type UpdateClosure = Arc<dyn Fn(&mut Context) -> Result<Json> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct UpdatedEntity {
    /// The key as the user gave it.
    pub name: Name,
    pub key: Key,
    pub expected: ExpectedVersion,
}

/// What the caller saw when it read the entity.
#[derive(Clone, Copy)]
pub(crate) enum ExpectedVersion {
    /// The change is made whatever the entity is.
    Any,
    Absent,
    Exactly(Version),
}

#[derive(Clone, Debug)]
pub(crate) struct UpdateReply {
    pub answer: UpdateAnswer,
    /// It is the answer to an earlier request with the same id.
    pub is_repeat: bool,
}

/// Extends a claim.
#[derive(Clone)]
pub(crate) struct RenewClaim {
    pub key: WorkKey,
    pub token: ClaimToken,
    /// The size of the events in the claimed record, which is written again.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClaimStatus {
    Renewed,
    /// The claim has lapsed, and the job may be another replica's by now.
    Lost,
}
