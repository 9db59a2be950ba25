//! Runs code from outside any handler on an entity.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Turn;
use super::input::{Reply, Update, Updated};
use crate::handler::call::Origin;
use crate::handler::method::Answer;
use crate::record::key::Key;
use crate::store::StoreResult;
use crate::{Call, Error, Failure};

impl Turn<'_> {
    pub(super) async fn update(&mut self, key: &Key, update: Update) -> StoreResult<Reply> {
        if let Some(first) = update
            .answer
            .as_ref()
            .map(|answer| self.records.get(answer))
            .transpose()?
            .flatten()
        {
            return Ok(Reply::Updated(first, true));
        }
        if let Some(expected) = update.expected {
            match self.records.raw(key).map(|(version, _)| version) {
                current if current == expected => {}
                Some(_) if expected.is_none() => return Ok(Reply::Refused(Error::Blind)),
                current => return Ok(Reply::Refused(Error::Stale { current })),
            }
        }
        let origin = Origin {
            trace: update.trace,
            ..Origin::default()
        };
        let call = Call::direct(
            Origin {
                to: update.key.clone(),
                ..origin.clone()
            },
            self.now(),
            self.mint_id(),
        );
        let entity = update.key.as_ref().map(|_| key.clone());
        let mut cx = self.context(call, entity.as_slice());
        let ran = catch_unwind(AssertUnwindSafe(|| (update.run)(&mut cx)));
        let ran = ran.unwrap_or_else(|panic| Err(Failure::panicked(panic)));
        let checked = cx
            .effects
            .get_mut()
            .failure
            .take()
            .map_or(ran.clone().map(|_| Answer::Done), Err);
        let answer = match self.vet(&mut cx, checked).await?.and(ran) {
            Ok(answer) => answer,
            Err(failure) => return Ok(Reply::Refused(failure.into_error())),
        };
        let (_, events) = self.keep(&origin, cx.effects.into_inner());
        let version = entity
            .and_then(|key| self.records.raw(&key))
            .map(|(version, _)| version);
        let updated = Updated {
            answer,
            version,
            events,
        };
        if let Some(key) = &update.answer {
            self.records
                .put(key, &updated, Some(self.expiry(self.now())));
        }
        Ok(Reply::Updated(updated, false))
    }
}
