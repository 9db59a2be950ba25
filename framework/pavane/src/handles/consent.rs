//! Asks a person before a step that cannot be taken back.
//!
//! The service refuses to start, explains why, and prints a resume code. A person agrees by
//! starting it again with that code in `PAVANE_RESUME`.

use std::fmt;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::definition::ServiceDefinition;
use crate::model::error::ConsentRequest;
use crate::{Error, record};

/// Stands for one situation of one service, so that a code which is left in the environment agrees
/// to nothing else.
#[derive(Clone, Copy)]
pub(crate) struct ResumeCode(u32);

impl ResumeCode {
    pub fn new(service: &ServiceDefinition, situation: &impl Serialize) -> Self {
        let bytes = record::encode(&(&service.config.namespace, &service.name, situation));
        Self(xxh3_64(&bytes) as u32)
    }

    /// The code for a further loss in the same situation. Whoever gives that code agrees to this
    /// one too.
    pub fn for_further_loss(self) -> Self {
        Self(xxh3_64(&self.0.to_le_bytes()) as u32)
    }

    /// Fails with the explanation and the code, unless the code has been given.
    pub fn require(self, service: &ServiceDefinition, explanation: &str) -> Result<(), Error> {
        let given = service.config.resume.as_deref().unwrap_or_default();
        if self.is_agreed_to_by(given) {
            tracing::warn!(service = %service.name, "resuming as told: {explanation}");
            return Ok(());
        }
        Err(Error::consent_required(ConsentRequest {
            explanation: explanation.to_owned(),
            code: self.to_string(),
        }))
    }

    /// `given` is a list of codes with commas between them. A situation has at most three codes.
    fn is_agreed_to_by(self, given: &str) -> bool {
        let second = self.for_further_loss();
        let third = second.for_further_loss();
        let accepted = [self.to_string(), second.to_string(), third.to_string()];
        given
            .split(',')
            .any(|code| accepted.contains(&code.trim().to_lowercase()))
    }
}

impl fmt::Display for ResumeCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:08x}", self.0)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_found_in_a_list_whatever_its_case() {
        let code = ResumeCode(0xab);
        assert!(code.is_agreed_to_by("12345678, 000000AB"));
        assert!(!code.is_agreed_to_by("12345678"));
        assert!(!code.is_agreed_to_by(""));
    }

    #[test]
    fn agreeing_to_a_greater_loss_covers_the_lesser_but_not_the_reverse() {
        let lesser = ResumeCode(0xab);
        let greater = lesser.for_further_loss();
        assert!(lesser.is_agreed_to_by(&greater.to_string()));
        assert!(!greater.is_agreed_to_by(&lesser.to_string()));
    }
}
