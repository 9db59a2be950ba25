//! The functions that generated code calls. Their bounds are the compile-time checks of `#[handlers]`.

use std::marker::PhantomData;

use pavane_protocol::Payload;
use serde_json::Value;

use super::outcome::Stop;
use super::spec::Answer;
use crate::model::event::{decode, encode};
use crate::{Event, Failure, Never, Result, Saga, Step};

#[diagnostic::on_unimplemented(
    message = "`{E}` is not a trigger of this step",
    label = "not in the step's line of `saga!`"
)]
pub trait TriggeredBy<E> {}

#[diagnostic::on_unimplemented(
    message = "`{E}` is neither a trigger nor the output of this step",
    label = "not in the step's line of `saga!`"
)]
pub trait Recalls<E> {}

#[diagnostic::on_unimplemented(
    message = "this compensation may have to run without `{E}`",
    label = "take a trigger of the step, or its output as `Option<&_>`",
    note = "a step that reaches the outside or waits is undone even if it never answered"
)]
pub trait SurelyRecalls<E> {}

#[diagnostic::do_not_recommend]
impl<E, T: TriggeredBy<E>> SurelyRecalls<E> for T {}

#[diagnostic::on_unimplemented(message = "`{E}` is not the output of a last step of `{Self}`")]
pub trait EndsWith<E> {}

#[diagnostic::on_unimplemented(message = "no step of `{Self}` has `{E}` as its output")]
pub trait EmittedIn<E> {}

#[diagnostic::on_unimplemented(
    message = "this step is a child saga",
    label = "add `then = method` to make its output"
)]
pub trait Acts {}

#[diagnostic::on_unimplemented(
    message = "this step is not a child saga",
    label = "`then` needs `child = Saga` in `saga!`"
)]
pub trait Spawns: Step {
    type Child: Saga;
}

#[diagnostic::on_unimplemented(
    message = "the pivot cannot be undone",
    label = "write `compensate = none`"
)]
pub trait Reversible {}

#[diagnostic::on_unimplemented(
    message = "this step can write, and its saga may still be aborted after it has succeeded",
    label = "its writes would stand while the other steps are undone",
    note = "name a compensation, or mark the step `pivot` in `saga!`",
    note = "if it only reads, or its writes should outlast an abort, write `compensate = keep`"
)]
pub trait Final {}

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

pub const fn is_searchable<E: Event>() -> bool {
    let mut fields = E::FIELDS.as_bytes();
    while let [sign, rest @ ..] = fields
        && *sign != b'?'
    {
        fields = rest;
    }
    !fields.is_empty()
}

#[diagnostic::on_unimplemented(
    message = "this step must return `Outcome<{T}, {R}>`",
    label = "these types differ from the step's line of `saga!`"
)]
pub trait StepResult<T, R> {
    fn answer(self) -> Result<Answer>;
}

#[diagnostic::do_not_recommend]
impl<T: Event, R: Event, const MAY_WAIT: bool> StepResult<T, R>
    for Result<T, Stop<T, R, MAY_WAIT>>
{
    fn answer(self) -> Result<Answer> {
        self.map_or_else(stopped, |output| Ok(Answer::Succeeded(encode(&output)?)))
    }
}

fn stopped<T: Event, R: Event, const MAY_WAIT: bool>(stop: Stop<T, R, MAY_WAIT>) -> Result<Answer> {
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

pub fn outcome<T: Step>(_: T, result: impl StepResult<T::Output, T::Rejection>) -> Result<Answer> {
    result.answer()
}

pub fn spawned<T: Spawns>(
    _: T,
    result: Result<<T::Child as Saga>::Request, Stop<T::Output, Never>>,
) -> Result<Answer> {
    result.map_or_else(stopped, |request| {
        Ok(Answer::Spawns(T::Child::INFO, encode(&request)?))
    })
}

pub fn output<T: Step>(_: T, result: Result<T::Output>) -> Result<Answer> {
    Ok(Answer::Succeeded(encode(&result?)?))
}

pub fn done(result: impl Done) -> Result<Answer> {
    result.done().map(|()| Answer::Done)
}

pub fn optional<E: Event>(payloads: &[Payload]) -> Result<Option<E>> {
    payloads
        .iter()
        .find(|payload| payload.name == E::NAME)
        .map(decode)
        .transpose()
}

pub fn required<E: Event>(payloads: &[Payload]) -> Result<E> {
    let advice =
        "its saga began under another plan, or the step never answered; take it as `Option<&_>`";
    optional(payloads)?
        .ok_or_else(|| Failure::fatal(format_args!("the step has no `{}`: {advice}", E::NAME)))
}

pub fn rejection<E: Event>(event: &Payload) -> Option<Result<E>> {
    (event.name == E::NAME).then(|| decode(event))
}

/// Asks whether a type has a trait: an inherent item whose bounds hold wins over a trait's item.
pub struct Probe<T>(PhantomData<T>);

impl<T: schemars::JsonSchema> Probe<T> {
    pub fn schema() -> Option<Value> {
        let settings = schemars::generate::SchemaSettings::draft07()
            .with(|settings| settings.inline_subschemas = true);
        Some(
            settings
                .into_generator()
                .into_root_schema_for::<T>()
                .to_value(),
        )
    }
}

impl<T: std::error::Error> Probe<T> {
    pub const IS_ERROR: bool = true;
}

impl<A, T, R> Probe<Result<A, Stop<T, R, true>>> {
    pub const MAY_WAIT: bool = true;

    pub fn surely_recalls_if_it_waits<E, S: SurelyRecalls<E>>(_: S) {}
}

pub trait NeverWaits {
    const MAY_WAIT: bool = false;

    fn surely_recalls_if_it_waits<E, S>(_: S) {}
}

impl<T> NeverWaits for Probe<T> {}

pub trait NoSchema {
    fn schema() -> Option<Value> {
        None
    }
}

impl<T> NoSchema for Probe<T> {}

pub trait NotAnError {
    const IS_ERROR: bool = false;
}

impl<T> NotAnError for Probe<T> {}
