//! Turns a parsed saga into a plan, or points at what is wrong with it.

use pavane_protocol::{Plan, Spanned, StepDraft, check_token};
use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::{Error, Result};

use super::parse::{Saga, Step};

/// A name or path as text, with its tokens for an error to point at.
fn spanned(name: impl ToTokens) -> Spanned<TokenStream> {
    let tokens = name.into_token_stream();
    let text = tokens.to_string().replace(' ', "");
    (text, tokens)
}

pub fn plan(saga: &Saga) -> Result<Plan> {
    if let Err(error) = check_token(&saga.kind()) {
        return Err(Error::new_spanned(
            &saga.name,
            format!("the saga's kind {error}"),
        ));
    }
    let drafts = saga.steps.iter().map(draft).collect::<Result<Vec<_>>>()?;
    Plan::from_drafts(&spanned(&saga.name), &drafts)
        .map_err(|(tokens, problem)| Error::new_spanned(tokens, problem))
}

fn draft(step: &Step) -> Result<StepDraft<TokenStream>> {
    let name = &step.name;
    if let Some(child) = &step.child {
        if let Some(rejection) = &step.rejection {
            let problem =
                format!("`{name}` is a child saga, and rejects with its child's rejections");
            return Err(Error::new_spanned(rejection, problem));
        }
        if step.pivot {
            let problem = format!("`{name}` is a child saga, so it cannot be the pivot");
            return Err(Error::new_spanned(child, problem));
        }
    }

    Ok(StepDraft {
        name: spanned(name),
        triggers: step.triggers.iter().map(spanned).collect(),
        after: step.after.iter().map(spanned).collect(),
        output: spanned(&step.output),
        rejection: step.rejection.as_ref().map(spanned),
        pivot: step.pivot,
        deadline: step.deadline.map(|deadline| deadline.0),
    })
}
