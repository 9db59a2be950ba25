//! Deals with a record whose due time has come.

use std::time::Duration;

use super::Turn;
use crate::record::key::{Key, Tag};
use crate::store::{StoreError, StoreResult};

/// How long a record that this build cannot deal with is left, for a newer build or a person.
const LOOK_AGAIN: Duration = Duration::from_secs(60);

impl Turn<'_> {
    pub(super) fn due(&mut self, key: &Key) -> StoreResult<()> {
        if !self.records.is_due(key) {
            return Ok(());
        }
        let result = match key.tag() {
            Some(Tag::Owner) => self.saga_is_due(key),
            Some(Tag::Retired) => self.retired_is_due(key),
            Some(Tag::Step | Tag::Inbox | Tag::Timer) => self.work_is_due(key),
            Some(Tag::Answer | Tag::View) => {
                self.expire(key);
                Ok(())
            }
            _ => Err(StoreError::Newer(
                format!("{key:?} is of a kind that only a newer release of Pavane knows").into(),
            )),
        };
        match result {
            Err(problem @ (StoreError::Damaged(_) | StoreError::Newer(_))) => {
                tracing::error!(service = %self.shared.service.name, "a record that is due is left as it is: {problem}");
                self.records.postpone(key, self.now() + LOOK_AGAIN);
                Ok(())
            }
            result => result,
        }
    }
}
