//! Asks a person before a step that cannot be taken back, by refusing to start and printing a code.

use serde::Serialize;

use crate::model::error::ConsentRequest;
use crate::shared::Shared;
use crate::{Error, record};

/// Stands for one situation of one service, so that a code which is left in the environment agrees to nothing else.
#[derive(Clone, Copy)]
pub(crate) struct Code(u32);

impl Code {
    pub fn new(shared: &Shared, situation: &impl Serialize) -> Self {
        let bytes = record::encode(&(
            &shared.service.config.namespace,
            &shared.service.name,
            situation,
        ));
        Self(xxhash_rust::xxh3::xxh3_64(&bytes) as u32)
    }

    /// The code for a further loss in the same situation. Giving it agrees to this one too.
    pub fn further(self) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(&self.0.to_le_bytes()) as u32)
    }

    fn is_given(self, shared: &Shared) -> bool {
        let codes = [self, self.further(), self.further().further()].map(|code| code.to_string());
        let given = shared.service.config.resume.as_deref().unwrap_or_default();
        given
            .split(',')
            .any(|given| codes.contains(&given.trim().to_lowercase()))
    }

    /// Fails with the account and the code, unless the code has been given.
    pub fn require(self, shared: &Shared, account: &str) -> Result<(), Error> {
        if self.is_given(shared) {
            tracing::warn!(service = %shared.service.name, "resuming as told: {account}");
            return Ok(());
        }
        Err(Error::consent_required(ConsentRequest {
            explanation: account.to_owned(),
            code: self.to_string(),
        }))
    }
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// Makes one refusal of several, so that a person can agree to all of them at once. An error that
/// nobody may overrule is given instead, since it has to be put right first.
pub(crate) fn join(refusals: &[Error]) -> Error {
    let mut explanations = Vec::new();
    let mut codes = Vec::new();
    for refusal in refusals {
        let Some(request) = refusal.consent_request() else {
            return refusal.clone();
        };
        explanations.push(request.explanation.as_str());
        codes.push(request.code.as_str());
    }

    let mut explanation = explanations.join("\n");
    if explanations.len() > 1 {
        explanation.push('\n');
    }
    Error::consent_required(ConsentRequest {
        explanation,
        code: codes.join(","),
    })
}
