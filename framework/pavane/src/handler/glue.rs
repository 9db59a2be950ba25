//! The functions that the code of `#[handlers]` calls.
//!
//! Many of them do nothing. Their bounds are the macro's compile-time checks, and the message of a
//! trait that is not implemented is the error that the user sees.

use std::marker::PhantomData;

use pavane_events::__private::{
    Acts, EmittedIn, EndsWith, Final, Recalls, Reversible, Spawns, TriggeredBy,
};
use pavane_events::{Never, Saga, Step};
use pavane_protocol::{Name, Payload};

use super::call::Call;
use super::definition::HandlerDefinition;
use super::failure::Failure;
use super::masking::masking_errors;
use super::method::{Answer, Method, Mode, Prepared};
use super::outcome::{Result, Stop};
use super::registry::Registry;
use crate::model::event::{Event, decode, encode};

#[diagnostic::on_unimplemented(
    message = "this compensation may have to run without `{E}`",
    label = "take a trigger of the step, or its output as `Option<&_>`",
    note = "a step that reaches the outside or waits is undone even if it never answered"
)]
pub trait SurelyRecalls<E> {}

#[diagnostic::do_not_recommend]
impl<E, T: TriggeredBy<E>> SurelyRecalls<E> for T {}

#[diagnostic::on_unimplemented(
    message = "a guest recalls only the event that it reacted to, `{Self}`, and not `{E}`"
)]
pub trait Is<E> {}

#[diagnostic::do_not_recommend]
impl<E> Is<E> for E {}

pub fn triggered_by<E, T: TriggeredBy<E>>(_: T) {}
pub fn recalls<E, T: Recalls<E>>(_: T) {}
pub fn surely_recalls<E, T: SurelyRecalls<E>>(_: T) {}
pub fn ends_with<E, T: Spawns<Child: EndsWith<E>>>(_: T) {}
pub fn emitted_in<E, S: EmittedIn<E>>(_: S) {}
pub fn same_event<E, F: Is<E>>(_: PhantomData<F>) {}
pub fn acts(_: impl Acts) {}
pub fn reversible(_: impl Reversible) {}
pub fn is_final(_: impl Final) {}

/// Asks whether a step's return type is a `Deferred`, which an alias may hide from the macro.
///
/// An inherent item whose type fits is chosen over a trait's item of the same name. So the inherent
/// items answer "yes", and [`NeverWaits`] answers "no".
pub struct Returns<T>(PhantomData<T>);

impl<A, T, R> Returns<Result<A, Stop<T, R, true>>> {
    pub const MAY_WAIT: bool = true;

    pub fn surely_recalls_if_it_waits<E, S: SurelyRecalls<E>>(_: S) {}
}

pub trait NeverWaits {
    const MAY_WAIT: bool = false;

    fn surely_recalls_if_it_waits<E, S>(_: S) {}
}

impl<T> NeverWaits for Returns<T> {}

#[diagnostic::on_unimplemented(
    message = "this step must return `Outcome<{T}, {R}>`",
    label = "these types differ from the step's line of `saga!`"
)]
pub trait StepResult<T, R> {
    fn answer(self) -> Result<Answer>;
}

#[diagnostic::do_not_recommend]
impl<T: Event, R: Event, const WAITS: bool> StepResult<T, R> for Result<T, Stop<T, R, WAITS>> {
    fn answer(self) -> Result<Answer> {
        match self {
            Ok(output) => Ok(Answer::Succeeded(encode(&output)?)),
            Err(stop) => stopped(stop),
        }
    }
}

fn stopped<T: Event, R: Event, const WAITS: bool>(stop: Stop<T, R, WAITS>) -> Result<Answer> {
    match stop {
        Stop::Rejected(rejection) => Ok(Answer::Rejected(encode(&rejection)?)),
        Stop::Skipped(output) => Ok(Answer::Skipped(encode(&output)?)),
        Stop::Waits => Ok(Answer::Waits),
        Stop::Failed(failure) => Err(failure),
    }
}

#[diagnostic::on_unimplemented(
    message = "this method must return `Result<()>` or nothing",
    label = "only a step's forward method has an output or can reject"
)]
pub trait Done {
    fn done(self) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl Done for () {
    fn done(self) -> Result<()> {
        Ok(())
    }
}

#[diagnostic::do_not_recommend]
impl<E: Into<Failure>> Done for Result<(), E> {
    fn done(self) -> Result<()> {
        self.map_err(Into::into)
    }
}

/// The answer of a step's forward method.
pub fn outcome<T: Step>(_: T, result: impl StepResult<T::Output, T::Rejection>) -> Result<Answer> {
    result.answer()
}

/// The answer of the forward method of a step that is a child saga.
pub fn spawned<T: Spawns>(
    _: T,
    result: Result<<T::Child as Saga>::Request, Stop<T::Output, Never>>,
) -> Result<Answer> {
    match result {
        Ok(request) => Ok(Answer::Spawns(
            T::Child::definition().clone(),
            encode(&request)?,
        )),
        Err(stop) => stopped(stop),
    }
}

/// The answer of a `then` method.
pub fn output<T: Step>(_: T, result: Result<T::Output>) -> Result<Answer> {
    Ok(Answer::Succeeded(encode(&result?)?))
}

/// The answer of any other method.
pub fn done(result: impl Done) -> Result<Answer> {
    result.done()?;
    Ok(Answer::Done)
}

/// Decodes the argument for an `Option<&E>`.
pub fn optional<E: Event>(payloads: &[Payload]) -> Result<Option<E>> {
    match payloads.iter().find(|payload| payload.name == E::NAME) {
        Some(payload) => Ok(Some(decode(payload)?)),
        None => Ok(None),
    }
}

/// Decodes the argument for an `&E`.
pub fn required<E: Event>(payloads: &[Payload]) -> Result<E> {
    optional(payloads)?.ok_or_else(|| {
        Failure::fatal(format_args!(
            "the step has no `{}`: its saga began under another plan, or the step never answered; \
             take it as `Option<&_>`",
            E::NAME
        ))
    })
}

/// Makes a method whose failures quote no secret. `reads` names the events that it takes.
pub fn method<F>(mode: Mode, reads: &[&str], prepare: F) -> Method
where
    F: Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static,
{
    let reads = reads.iter().copied().map(Name::from).collect();
    Method::new(mode, reads, masking_errors(prepare))
}

pub fn add_view(
    registry: &mut Registry,
    name: &str,
    version: u32,
    clear: Option<Method>,
    handlers: Vec<HandlerDefinition>,
) {
    registry.add_view(name, version, clear, handlers);
}
