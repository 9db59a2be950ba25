//! Checks the auditor's checkpoints against the stream, and goes back to the newest one that holds.

use std::sync::Arc;

use super::observe::Observation;
use super::position::{Checkpoint, Position};
use super::{Notices, WriteChain};
use crate::bus::{Bus, Stream, StreamState};
use crate::definition::ServiceDefinition;
use crate::record::ViewState;
use crate::{Error, ErrorKind};

/// Takes the position and the views back to where the stream is still as they knew it.
pub(crate) struct Rewinder {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub notices: Notices,
}

impl Rewinder {
    /// Goes back to the newest checkpoint that still holds, and returns its sequence.
    pub(super) async fn go_back(
        &self,
        position: &mut Position,
        seen: &Observation,
        writes: &mut WriteChain,
    ) -> Result<u64, Error> {
        position.distrust_reused_sequences(seen);
        self.drop_lost_checkpoints(position, seen).await?;

        let intact_to = position.newest().sequence;
        for view in self.service.registry.views.values() {
            let rewind = |state: &mut ViewState| {
                state.rewind(intact_to);
                Ok(())
            };
            writes
                .edit(&ViewState::key(&view.stored_name), rewind)
                .await?;
        }
        Ok(intact_to)
    }

    /// Drops the checkpoints that no longer hold. It parks a notice if the service had fallen so
    /// far behind that the other services cannot publish again all that it missed.
    async fn drop_lost_checkpoints(
        &self,
        position: &mut Position,
        seen: &Observation,
    ) -> Result<(), Error> {
        let Some(caught_up_at) = position.caught_up_at() else {
            return Ok(());
        };
        let mut has_dropped_any = false;
        while !self.holds(&position.newest(), &seen.stream).await? {
            position.checkpoints.pop();
            has_dropped_any = true;
        }

        // The latest time at which the loss can have happened.
        let lost_by = if seen.stream.created > caught_up_at {
            seen.stream.created
        } else if has_dropped_any {
            seen.now
        } else {
            return Ok(());
        };
        let retention = self.service.config.outbox_retention;
        if lost_by.since(caught_up_at) > retention {
            self.notices
                .beyond_repair(caught_up_at, lost_by - retention, seen.now)
                .await?;
        }
        Ok(())
    }

    /// Fails unless the stream is still the one that the round observed at its start. If it is not,
    /// what the round has read proves nothing.
    pub(super) async fn check_unchanged(
        &self,
        position: &Position,
        checkpoint: &Checkpoint,
        stream: &StreamState,
    ) -> Result<(), Error> {
        let is_unchanged = if stream.epoch.is_some() {
            self.bus.state(&Stream::Events).await?.epoch == stream.epoch
        } else if position.has_new_hole(stream) {
            // The hole may lie just where a checkpoint does, so the checkpoints cannot tell.
            true
        } else {
            self.holds(checkpoint, stream).await? && self.holds(&position.newest(), stream).await?
        };
        if !is_unchanged {
            return Err(Error::new(
                ErrorKind::BrokerUnavailable,
                "the stream changed during an audit",
            ));
        }
        Ok(())
    }

    /// Whether the checkpoint's message is still the one at its sequence, or has only expired.
    async fn holds(&self, checkpoint: &Checkpoint, stream: &StreamState) -> Result<bool, Error> {
        match judge(checkpoint, stream) {
            CheckpointState::Holds => Ok(true),
            CheckpointState::Lost => Ok(false),
            CheckpointState::DependsOnMessage => {
                let stored = self.bus.get(&Stream::Events, checkpoint.sequence).await?;
                Ok(stored.is_some_and(|stored| stored.time == checkpoint.time))
            }
        }
    }
}

/// What the stream's state alone says about a checkpoint.
#[derive(Debug, PartialEq, Eq)]
enum CheckpointState {
    Holds,
    Lost,
    /// The stream has its sequence, so the message there has to be read.
    DependsOnMessage,
}

fn judge(checkpoint: &Checkpoint, stream: &StreamState) -> CheckpointState {
    if checkpoint.sequence == 0 {
        return CheckpointState::Holds;
    }
    if checkpoint.sequence > stream.last {
        return CheckpointState::Lost;
    }
    if checkpoint.sequence >= stream.first {
        return CheckpointState::DependsOnMessage;
    }
    // Its message has left the head of the stream, so it cannot be newer than those that remain.
    if stream.messages == 0 || checkpoint.time <= stream.first_time {
        CheckpointState::Holds
    } else {
        CheckpointState::Lost
    }
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Timestamp;

    use super::*;

    /// Judges a checkpoint against a stream of the messages 10 to 20, which begins at the time 100.
    fn state_of(sequence: u64, time: i64) -> CheckpointState {
        let stream = StreamState {
            first: 10,
            first_time: Timestamp::from_micros(100),
            last: 20,
            messages: 11,
            ..StreamState::default()
        };
        let time = Timestamp::from_micros(time);
        judge(
            &Checkpoint {
                sequence,
                time,
                ..Checkpoint::default()
            },
            &stream,
        )
    }

    #[test]
    fn the_beginning_of_the_stream_always_holds() {
        assert_eq!(state_of(0, 500), CheckpointState::Holds);
    }

    #[test]
    fn a_checkpoint_past_the_end_is_lost() {
        assert_eq!(state_of(21, 500), CheckpointState::Lost);
    }

    #[test]
    fn a_checkpoint_within_the_stream_depends_on_its_message() {
        assert_eq!(state_of(10, 100), CheckpointState::DependsOnMessage);
        assert_eq!(state_of(20, 500), CheckpointState::DependsOnMessage);
    }

    #[test]
    fn a_checkpoint_before_the_head_holds_unless_it_is_newer_than_the_head() {
        assert_eq!(state_of(9, 100), CheckpointState::Holds);
        assert_eq!(state_of(9, 101), CheckpointState::Lost);
    }
}
