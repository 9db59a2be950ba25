//! The replies to a turn's inputs, which their senders get once it is committed.

use super::command::Reply;
use crate::Error;
use crate::record::key::Key;
use crate::record::{SagaKey, WorkKey};

/// Stands for the sender of one input.
#[derive(Clone, Copy)]
pub(super) struct Caller(usize);

#[derive(Default)]
pub(super) struct Replies {
    replies: Vec<Result<Reply, Error>>,
    /// The sagas that callers have started in this turn and whose first steps have yet to run, by
    /// the key of that step.
    fresh_starts: foldhash::HashMap<Key, FreshStart>,
}

/// A start that can still be refused, because nothing of it has been committed.
pub(super) struct FreshStart {
    pub caller: Caller,
    pub saga: SagaKey,
}

impl Replies {
    pub fn add_caller(&mut self) -> Caller {
        self.replies.push(Ok(Reply::None));
        Caller(self.replies.len() - 1)
    }

    pub fn set(&mut self, caller: Caller, reply: Result<Reply, Error>) {
        self.replies[caller.0] = reply;
    }

    pub fn add_fresh_start(&mut self, first_step: &WorkKey, start: FreshStart) {
        self.fresh_starts.insert(first_step.untyped(), start);
    }

    pub fn take_fresh_start(&mut self, first_step: &Key) -> Option<FreshStart> {
        self.fresh_starts.remove(first_step)
    }

    /// Refuses a start after all. Whoever else started the same saga in this turn was given the
    /// same run, and is refused too.
    pub fn refuse_start(&mut self, caller: Caller, error: &Error) {
        let Ok(Reply::Started(refused)) = self.replies[caller.0] else {
            unreachable!("a start is answered before its first step runs");
        };
        for reply in &mut self.replies {
            if matches!(reply, Ok(Reply::Started(started)) if started.run == refused.run) {
                *reply = Err(error.clone());
            }
        }
    }

    pub fn into_vec(self) -> Vec<Result<Reply, Error>> {
        self.replies
    }
}
