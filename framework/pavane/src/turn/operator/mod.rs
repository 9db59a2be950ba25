//! Carries out operator commands, and publishes an answer to each.

mod intervene;
mod precondition;

use pavane_protocol::{
    Action, Cancellation, Cause, Envelope, Intervention, Notice, OperatorCommand, Precondition,
    Timestamp,
};
use serde::Deserialize;

use super::agenda::OperatorRequest;
use super::command::CancelSaga;
use super::owner;
use super::state::TurnState;
use crate::handler::failure::cut_short;
use crate::handler::registry::View;
use crate::record::{Origin, ReplayRequest, ReplayRequests, SagaRecord, ViewState};
use crate::store::{StoreError, StoreResult};

/// What came of a command, in words for the operator.
enum Response {
    Done(String),
    /// It was done to a handler's work.
    Intervened(String, Intervention),
    /// Nothing was done, for this reason.
    Refused(String),
}

/// Who gave a command, and why.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Signature {
    by: String,
    why: String,
}

/// Carries out a command or refuses it, once, and says which.
pub(super) async fn handle(turn: &mut TurnState<'_>, request: OperatorRequest) -> StoreResult<()> {
    let OperatorRequest {
        inbox,
        event,
        command,
    } = request;
    if turn.records.exists(&inbox) {
        return Ok(());
    }

    let mut origin = Origin::of(&event);
    let signature;
    let response;
    match command {
        Ok(command) => {
            response = match carry_out(turn, &command, event.time, &mut origin).await {
                Err(StoreError::Damaged(problem) | StoreError::Newer(problem)) => {
                    Response::Refused(problem.to_string())
                }
                result => result?,
            };
            signature = Signature {
                by: command.by,
                why: command.why,
            };
        }
        // It may come from a newer tool. The inbox record keeps a newer build from carrying it out
        // after this refusal.
        Err(error) => {
            response = Response::Refused(format!("this build cannot read the command: {error}"));
            signature = event.payload.body.parse().unwrap_or_default();
        }
    }
    turn.horizon
        .write_inbox_record(&mut turn.records, &inbox, event.time);
    answer(turn, &event, &origin, signature, response);
    Ok(())
}

fn answer(
    turn: &mut TurnState<'_>,
    command: &Envelope,
    origin: &Origin,
    signature: Signature,
    response: Response,
) {
    let by = cut_short(signature.by);
    let why = cut_short(signature.why);
    let (result, intervention) = match response {
        Response::Done(account) => (Ok(cut_short(account)), None),
        Response::Intervened(account, intervention) => (Ok(cut_short(account)), Some(intervention)),
        Response::Refused(reason) => (Err(cut_short(reason)), None),
    };
    tracing::info!(service = %turn.service.name, ?by, ?why, ?result, "an operator command");
    let notice = Notice::CommandAnswered {
        command: command.id,
        by,
        why,
        result,
        intervention,
    };
    turn.publish_notice(origin, &notice);
}

/// If the command turns out to concern a saga, this puts that saga in `origin`, so that the answer
/// joins its timeline.
async fn carry_out(
    turn: &mut TurnState<'_>,
    command: &OperatorCommand,
    given_at: Timestamp,
    origin: &mut Origin,
) -> StoreResult<Response> {
    // A retry ends the parking that it names, so it cannot happen twice even with no inbox record.
    let works_only_once = matches!(command.action, Action::Retry(_))
        && matches!(
            command.seen,
            Some(Precondition::Work {
                parking: Some(_),
                ..
            })
        );
    if turn.horizon.is_before_watermark(given_at) && !works_only_once {
        return Ok(Response::Refused(format!(
            "the command is from {given_at}, too old to tell whether it has been carried out: give \
             it again if it is still needed"
        )));
    }

    match &command.action {
        Action::Retry(target) | Action::Discard(target) | Action::Resolve(target, _) => {
            intervene::intervene(turn, target, command, given_at, origin).await
        }
        Action::Abort { kind, id } => abort(turn, kind, id, command, origin).await,
        Action::Rebuild(name) => match turn.service.registry.views.get(name) {
            Some(view) => edit_view(turn, view, |state| state.rebuild(view.version)).await,
            None => Ok(Response::Refused(format!("there is no view `{name}`"))),
        },
        Action::Replay {
            handler,
            from,
            saga,
        } => {
            let request = ReplayRequest {
                handler: handler.clone(),
                from: *from,
                saga: saga.clone(),
            };
            replay(turn, request).await
        }
    }
}

async fn abort(
    turn: &mut TurnState<'_>,
    kind: &str,
    id: &str,
    command: &OperatorCommand,
    origin: &mut Origin,
) -> StoreResult<Response> {
    let record = turn.records.fetch(&SagaRecord::key(kind, id)).await?;
    let (Some(saga), Some(record)) = (turn.service.registry.owned.get(kind), record) else {
        return Ok(Response::Refused(format!(
            "this service has no {kind} {id:?}"
        )));
    };
    if let Some(Precondition::Run(run)) = command.seen
        && run != record.saga.run
    {
        return Ok(Response::Refused(format!(
            "the {kind} {id:?} has been started again since the command was given"
        )));
    }

    origin.saga = Some(record.saga);
    let cancel = CancelSaga {
        saga: saga.clone(),
        id: id.into(),
        cause: cause_of(command),
    };
    let response = match owner::cancel(turn, cancel)? {
        Cancellation::Aborted => Response::Done("aborted".into()),
        Cancellation::Pending => Response::Done("the pivot has been asked to reject".into()),
        Cancellation::TooLate => {
            Response::Refused("too late: the saga is past its point of no return".into())
        }
        Cancellation::Unknown => Response::Refused(format!("no {kind} with this id has started")),
    };
    Ok(response)
}

/// The view's task notices the change, and does the work.
async fn edit_view(
    turn: &mut TurnState<'_>,
    view: &View,
    edit: impl FnOnce(&mut ViewState),
) -> StoreResult<Response> {
    let key = ViewState::key(&view.stored_name);
    let mut state = turn.records.fetch(&key).await?.unwrap_or_default();
    edit(&mut state);
    turn.records.put(&key, &state, None);
    Ok(Response::Done("under way".into()))
}

/// A view is rewound. A handler's replay is left for the auditor.
async fn replay(turn: &mut TurnState<'_>, request: ReplayRequest) -> StoreResult<Response> {
    let registry = &turn.service.registry;
    let name = &request.handler;
    let is_handler = registry
        .handlers
        .get(name)
        .is_some_and(|handler| handler.view.is_none());
    if is_handler {
        let key = ReplayRequests::key();
        let mut requests = turn.records.fetch(&key).await?.unwrap_or_default();
        requests.0.push(request);
        turn.records.put(&key, &requests, None);
        return Ok(Response::Done("under way".into()));
    }
    match registry.views.get(name) {
        Some(view) => {
            edit_view(turn, view, |state| {
                state.rewind(request.from.saturating_sub(1))
            })
            .await
        }
        None => Ok(Response::Refused(format!(
            "there is no handler or view `{name}`"
        ))),
    }
}

/// The cause of an abort that the command brings about.
fn cause_of(command: &OperatorCommand) -> Cause {
    Cause::Requested {
        by: cut_short(command.by.clone()),
        why: cut_short(command.why.clone()),
    }
}
