//! Sets and cancels timers. A call that a timer's handler has under way outlives its timer.

use std::time::Duration;

use pavane_protocol::{EventId, Name, Payload, Phase};

use super::Turn;
use crate::Context;
use crate::handler::call::Origin;
use crate::record::key::{Key, Tag};
use crate::record::{JobState, Work};
use crate::store::StoreResult;
use pavane_protocol::handler_name;

/// Where the work of a call is kept once its timer has been changed or cancelled.
fn orphan_key(token: u64) -> Key {
    Key::inbox(EventId::derived("a timer's call", &token.to_be_bytes()), "")
}

/// Whether this is the call of a timer that has been changed or cancelled since.
pub(super) fn is_orphan(key: &Key, work: &Work) -> bool {
    key.is(Tag::Inbox) && handler_name::is_timer(&work.handler)
}

/// The change to the timer came after its handler was called, so the handler must not set it again.
pub(super) fn keep_off_own_timer(cx: &mut Context) {
    let call = &cx.call;
    cx.effects.get_mut().timers.retain(|timer| {
        handler_name::timer(timer.event) != call.handler
            || Some(&timer.key) != call.origin.to.as_ref()
    });
}

impl Turn<'_> {
    pub(super) fn set_timer(
        &mut self,
        key: &Key,
        set: Option<(Name, Duration, Payload, Origin)>,
    ) -> StoreResult<()> {
        if let Some(mut replaced) = self.records.get::<Work>(key)? {
            match replaced.claim().filter(|_| replaced.step.is_in_flight()) {
                Some(claim) => {
                    let orphan = orphan_key(claim.token);
                    self.records.mint(orphan.clone());
                    self.save(&orphan, &replaced);
                }
                None => {
                    let failed = replaced
                        .job
                        .as_ref()
                        .filter(|_| replaced.step.has_begun())
                        .map(|job| job.error.clone());
                    self.drop_job(key, &mut replaced);
                    if let Some(error) = failed {
                        let orphan = orphan_key(self.shared.random.u64());
                        let error = format!(
                            "its timer was changed after a call that may have had its effect: {error}"
                        );
                        self.records.mint(orphan.clone());
                        self.park_once(&orphan, replaced, error);
                    }
                }
            }
        }
        let Some((handler, delay, event, origin)) = set else {
            self.records.delete(key);
            return Ok(());
        };
        let identity = Some(self.mint_id());
        let mut work = Work {
            handler,
            identity,
            origin,
            payloads: vec![event],
            forgettable: true,
            ..Work::default()
        };
        work.step.trigger();
        work.set(Phase::Forward, JobState::Later(self.now() + delay));
        self.save(key, &work);
        Ok(())
    }

    /// The work that is claimed with this token, and its key. That is `key`, unless a timer was changed meanwhile.
    pub(super) async fn claimed(
        &mut self,
        key: &Key,
        token: u64,
    ) -> StoreResult<Option<(Key, Work)>> {
        let has_token = |work: &Work| work.claim().is_some_and(|claim| claim.token == token);
        if let Some(work) = self.records.get(key)?.filter(has_token) {
            return Ok(Some((key.clone(), work)));
        }
        if !key.is(Tag::Timer) {
            return Ok(None);
        }
        let orphan = orphan_key(token);
        self.load(vec![orphan.clone()]).await?;
        Ok(self
            .records
            .get(&orphan)?
            .filter(has_token)
            .map(|work| (orphan, work)))
    }
}
