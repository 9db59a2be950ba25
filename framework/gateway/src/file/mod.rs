//! The gateway's TOML file: its sagas, and the URLs of the participants that it calls.

mod read;
mod syntax;

use std::collections::BTreeMap;
use std::sync::Arc;

use pavane::Error;
use pavane::dynamic::{EventDefinition, Policy, SagaDefinition};
use pavane::protocol::StepIndex;
use reqwest::Url;

/// A checked gateway file.
pub struct File {
    /// The name of the gateway's service.
    pub(crate) service: String,
    pub(crate) listen: String,
    /// Where others reach the gateway, without a trailing slash.
    pub(crate) url: Option<String>,
    pub(crate) sagas: Arc<[Saga]>,
}

/// A saga, and the gateway's part in it.
pub(crate) struct Saga {
    pub definition: SagaDefinition,
    /// The steps that the gateway serves. Other services serve the rest.
    pub steps: BTreeMap<StepIndex, Participant>,
    pub guests: Vec<Guest>,
}

/// A participant that joins a saga over HTTP, from outside its plan.
pub(crate) struct Guest {
    pub name: String,
    /// The body that the guest joins with is kept as this event.
    pub event: EventDefinition,
    pub participant: Participant,
}

/// The URLs that are called for one step or guest.
pub(crate) struct Participant {
    /// Without it, a step succeeds with the body of its first trigger.
    pub forward: Option<Url>,
    pub compensate: Option<Url>,
    pub complete: Option<Url>,
    pub policy: Policy,
}

impl File {
    /// Reads the file's text. An error names the line and the key that are wrong.
    pub fn parse(text: &str) -> Result<Self, Error> {
        read::file(text)
    }

    /// Every URL that the gateway may call.
    pub(crate) fn urls(&self) -> Vec<&Url> {
        let mut urls = Vec::new();
        for saga in self.sagas.iter() {
            let guests = saga.guests.iter().map(|guest| &guest.participant);
            for participant in saga.steps.values().chain(guests) {
                let given = [
                    &participant.forward,
                    &participant.compensate,
                    &participant.complete,
                ];
                urls.extend(given.into_iter().flatten());
            }
        }
        urls
    }
}

impl Saga {
    /// Whether the gateway serves the first step, and so starts and decides sagas of this kind.
    pub fn is_owned(&self) -> bool {
        self.steps.contains_key(&0)
    }
}
