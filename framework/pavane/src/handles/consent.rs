//! Asks a person before a step that cannot be taken back, by refusing to start and printing a code.

use serde::Serialize;

use crate::shared::{Flaw, Shared};
use crate::{Error, record};

const PROMPT: &str = " To go on, start it again with PAVANE_RESUME=";

/// Stands for one situation of one service, so that a code which is left in the environment agrees to nothing else.
#[derive(Clone, Copy)]
pub(crate) struct Code(u32);

impl Code {
    pub fn new(shared: &Shared, situation: &impl Serialize) -> Self {
        let bytes = record::encode(&(&shared.config.namespace, &shared.name, situation));
        Self(xxhash_rust::xxh3::xxh3_64(&bytes) as u32)
    }

    /// The code for a further loss in the same situation. Giving it agrees to this one too.
    pub fn further(self) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(&self.0.to_le_bytes()) as u32)
    }

    fn is_given(self, shared: &Shared) -> bool {
        let codes = [self, self.further(), self.further().further()].map(|code| code.to_string());
        let given = shared.config.resume.as_deref().unwrap_or_default();
        given
            .split(',')
            .any(|given| codes.contains(&given.trim().to_lowercase()))
    }

    /// Fails with the account and the code, unless the code has been given.
    pub fn require(self, shared: &Shared, account: &str) -> Result<(), Error> {
        if self.is_given(shared) || shared.has(Flaw::NoConsent) {
            tracing::warn!(service = %shared.name, "resuming as told: {account}");
            return Ok(());
        }
        Err(Error::Recovery(format!("{account}{PROMPT}{self}")))
    }
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl Error {
    /// If a person may overrule this refusal to start: what to set [`Config::resume`](crate::Config::resume) to.
    pub fn resume_code(&self) -> Option<&str> {
        split(self).map(|(_, code)| code)
    }
}

fn split(error: &Error) -> Option<(&str, &str)> {
    match error {
        Error::Recovery(text) => text.rsplit_once(PROMPT),
        _ => None,
    }
}

/// One refusal with the accounts and codes of all of these. Any other error has to be put right first.
pub(crate) fn join(refusals: &[Error]) -> Error {
    if let Some(other) = refusals.iter().find(|error| error.resume_code().is_none()) {
        return other.clone();
    }
    let (accounts, codes): (Vec<_>, Vec<_>) = refusals.iter().filter_map(split).unzip();
    let last_line = if accounts.len() > 1 { "\n" } else { "" };
    Error::Recovery(format!(
        "{}{last_line}{PROMPT}{}",
        accounts.join("\n"),
        codes.join(",")
    ))
}
