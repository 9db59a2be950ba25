//! Carries out operators' orders, and answers each one.

use bytes::Bytes;
use pavane_protocol::{
    Action, Cancellation, Cause, Envelope, Intervention, Name, Notice, OperatorCommand,
    Precondition, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::Turn;
use super::input::Cancel;
use crate::handler::call::Origin;
use crate::handler::failure::cut_short;
use crate::record::SagaRecord;
use crate::record::key::{Key, Tag};
use crate::store::{StoreError, StoreResult};
use crate::tasks::views::ViewState;

/// What was done, or why nothing was.
pub(super) type Answer = Result<Done, String>;

/// What an order brought about.
pub(super) struct Done {
    /// In words, for the operator.
    pub account: String,
    pub intervention: Option<Intervention>,
}

impl From<&str> for Done {
    fn from(account: &str) -> Self {
        Self {
            account: account.into(),
            intervention: None,
        }
    }
}

/// Who gave an order, and why.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Signature {
    by: String,
    why: String,
}

/// The replays that the auditor has yet to carry out: the handler, the first sequence, and the saga if only one.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Replays(pub Vec<(Name, u64, Option<String>)>);

impl Replays {
    pub fn key() -> Key {
        Key::new(Tag::Meta, &[b"replays"])
    }
}

impl Turn<'_> {
    /// Carries out an order or refuses it, and says which. `mark` records that it has been answered.
    pub(super) async fn obey(
        &mut self,
        mark: &Key,
        event: &Envelope,
        order: OperatorCommand,
    ) -> StoreResult<()> {
        if self.records.exists(mark) {
            return Ok(());
        }
        let mut origin = Origin::of(event);
        let result = match self.carry_out(&order, event.time, &mut origin).await {
            Err(StoreError::Damaged(problem) | StoreError::Newer(problem)) => {
                Err(problem.to_string())
            }
            result => result?,
        };
        self.answer(
            mark,
            event,
            &origin,
            Signature {
                by: order.by,
                why: order.why,
            },
            result,
        );
        Ok(())
    }

    /// Refuses an order whose body this build cannot read, as one from a newer tool may be.
    pub(super) fn refuse_unreadable(&mut self, mark: &Key, event: &Envelope, error: &str) {
        let signature = event.payload.body.parse().unwrap_or_default();
        let refusal = format!("this build cannot read the order: {error}");
        self.answer(mark, event, &Origin::of(event), signature, Err(refusal));
    }

    fn answer(
        &mut self,
        mark: &Key,
        order: &Envelope,
        origin: &Origin,
        signature: Signature,
        result: Answer,
    ) {
        self.mark(mark, order.time);
        let by = cut_short(signature.by);
        let why = cut_short(signature.why);
        let (result, intervention) = match result {
            Ok(done) => (Ok(cut_short(done.account)), done.intervention),
            Err(refusal) => (Err(cut_short(refusal)), None),
        };
        tracing::info!(service = %self.shared.service.name, ?by, ?why, ?result, "an operator's order");
        self.notify(
            origin,
            &Notice::CommandAnswered {
                command: order.id,
                by,
                why,
                result,
                intervention,
            },
        );
    }

    /// Sets `origin` to the saga that the order turns out to concern, so that the answer joins its timeline.
    async fn carry_out(
        &mut self,
        order: &OperatorCommand,
        given: Timestamp,
        origin: &mut Origin,
    ) -> StoreResult<Answer> {
        // A retry ends the parking that it names, so it cannot be carried out twice even if its mark is gone.
        let works_once = matches!(
            (&order.action, order.seen),
            (
                Action::Retry(_),
                Some(Precondition::Work {
                    parking: Some(_),
                    ..
                })
            )
        );
        if given < self.watermark && !works_once {
            return Ok(Err(format!(
                "the order is from {given}, too old to tell whether it has been carried out: give it again if it is still needed"
            )));
        }
        match &order.action {
            Action::Retry(target) | Action::Discard(target) | Action::Resolve(target, _) => {
                self.intervene(target, order, given, origin).await
            }
            Action::Abort { kind, id } => self.abort(kind, id, order, origin).await,
            Action::Rebuild(view) => {
                self.edit_view(view, |state, version| state.rebuild(version))
                    .await
            }
            Action::Replay {
                handler,
                from,
                saga,
            } => self.replay(handler.clone(), *from, saga.clone()).await,
        }
    }

    pub(super) fn mark(&mut self, key: &Key, time: Timestamp) {
        self.records.set(
            key,
            Some(Bytes::new()),
            Some(self.expiry(time.max(self.now()))),
        );
    }

    async fn abort(
        &mut self,
        kind: &str,
        id: &str,
        order: &OperatorCommand,
        origin: &mut Origin,
    ) -> StoreResult<Answer> {
        let key = Key::owner(kind, id);
        self.load(vec![key.clone()]).await?;
        let (Some(saga), Some(record)) = (
            self.shared.service.registry.owned.get(kind).cloned(),
            self.records.get::<SagaRecord>(&key)?,
        ) else {
            return Ok(Err(format!("this service has no {kind} {id:?}")));
        };
        if matches!(order.seen, Some(Precondition::Run(run)) if run != record.saga.run) {
            return Ok(Err(format!(
                "the {kind} {id:?} has been started again since the order was given"
            )));
        }
        origin.saga = Some(record.saga);
        Ok(
            match self.cancel(
                &key,
                Cancel {
                    saga,
                    id: id.into(),
                    cause: cause_of(order),
                },
            )? {
                Cancellation::Aborted => Ok("aborted".into()),
                Cancellation::Pending => Ok("the pivot has been asked to reject".into()),
                Cancellation::TooLate => {
                    Err("too late: the saga is past its point of no return".into())
                }
                Cancellation::Unknown => Err(format!("no {kind} with this id has started")),
            },
        )
    }

    async fn edit_view(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut ViewState, u32),
    ) -> StoreResult<Answer> {
        let Some(view) = self.shared.service.registry.views.get(name) else {
            return Ok(Err(format!("there is no view `{name}`")));
        };
        let key = Key::view_state(&view.stored_name);
        self.load(vec![key.clone()]).await?;
        let mut state = self.records.get(&key)?.unwrap_or_default();
        edit(&mut state, view.version);
        self.records.put(&key, &state, None);
        Ok(Ok("under way".into()))
    }

    async fn replay(
        &mut self,
        handler: Name,
        from: u64,
        saga: Option<String>,
    ) -> StoreResult<Answer> {
        if self
            .shared
            .service
            .registry
            .handlers
            .get(&handler)
            .is_none_or(|handler| handler.view.is_some())
        {
            let result = self
                .edit_view(&handler, |state, _| state.rewind(from.saturating_sub(1)))
                .await?;
            return Ok(result.map_err(|_| format!("there is no handler or view `{handler}`")));
        }
        self.load(vec![Replays::key()]).await?;
        let mut replays: Replays = self.records.get(&Replays::key())?.unwrap_or_default();
        replays.0.push((handler, from, saga));
        self.records.put(&Replays::key(), &replays, None);
        Ok(Ok("under way".into()))
    }
}

/// The cause of an abort that the order brings about.
pub(super) fn cause_of(order: &OperatorCommand) -> Cause {
    Cause::Requested {
        by: cut_short(order.by.clone()),
        why: cut_short(order.why.clone()),
    }
}
