//! Turns a parsed saga into a plan, or points at what is wrong with it.

use pavane_protocol::{Plan, Spanned, StepDraft, check_token};
use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::{Error, Result};

use super::parse::{Saga, Step};

fn word(tokens: impl ToTokens) -> Spanned<TokenStream> {
    (
        tokens.to_token_stream().to_string().replace(' ', ""),
        tokens.into_token_stream(),
    )
}

fn refuse<T>(at: impl ToTokens, message: String) -> Result<T> {
    Err(Error::new_spanned(at, message))
}

pub fn plan(saga: &Saga) -> Result<Plan> {
    check_token(&saga.kind())
        .or_else(|error| refuse(&saga.name, format!("the saga's kind {error}")))?;
    let drafts = saga.steps.iter().map(draft).collect::<Result<Vec<_>>>()?;
    Plan::from_drafts(&word(&saga.name), &drafts).or_else(|(at, problem)| refuse(at, problem))
}

fn draft(step: &Step) -> Result<StepDraft<TokenStream>> {
    let name = &step.name;
    match (&step.rejection, &step.child) {
        (Some(rejection), Some(_)) => refuse(
            rejection,
            format!("`{name}` is a child saga, and rejects with its child's rejections"),
        ),
        (_, Some(child)) if step.pivot => refuse(
            child,
            format!("`{name}` is a child saga, so it cannot be the pivot"),
        ),
        _ => Ok(StepDraft {
            name: word(name),
            triggers: step.triggers.iter().map(word).collect(),
            after: step.after.iter().map(word).collect(),
            output: word(&step.output),
            rejection: step.rejection.as_ref().map(word),
            pivot: step.pivot,
            deadline: step.deadline.map(|deadline| deadline.0),
        }),
    }
}
