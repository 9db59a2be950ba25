//! Checks the gateway's file, and turns it into definitions.
//!
//! An error names the line and the key. It never quotes a URL, which may hold a password. For the
//! same reason it does not keep the TOML parser's error, which shows the whole line.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use pavane::dynamic::{EventDefinition, Policy, SagaDefinition, StepDefinition};
use pavane::protocol::{Plan, Spanned, StepDraft, check_event_name, check_token, parse_time_limit};
use pavane::{Error, ErrorKind};
use reqwest::Url;

use super::syntax::{Text, WrittenFile, WrittenGuest, WrittenSaga, WrittenStep};
use super::{File, Guest, Participant, Saga};

const DEFAULT_SERVICE: &str = "gateway";
const DEFAULT_ADDRESS: &str = "127.0.0.1:8070";

pub fn file(text: &str) -> Result<File, Error> {
    let reader = Reader { text };
    let written: WrittenFile = toml::from_str(text)
        .map_err(|error| reader.error_in(error.span().unwrap_or(0..0), error.message().trim()))?;
    reader.check_unique(written.saga.iter().map(|saga| &saga.kind))?;

    let service = match &written.service {
        Some(name) => reader.token(name)?,
        None => DEFAULT_SERVICE,
    };
    let url = reader.url(written.url.as_ref())?;
    let mut sagas = Vec::new();
    for saga in &written.saga {
        sagas.push(reader.saga(saga)?);
    }

    Ok(File {
        service: service.into(),
        listen: written.listen.unwrap_or_else(|| DEFAULT_ADDRESS.into()),
        url: url.map(|url| url.as_str().trim_end_matches('/').into()),
        sagas: sagas.into(),
    })
}

/// Reads the values of one file. It has the file's text, to find the line of an error.
struct Reader<'a> {
    text: &'a str,
}

fn trimmed(text: &Text) -> &str {
    text.get_ref().trim()
}

fn spanned(text: &Text) -> Spanned<Range<usize>> {
    (trimmed(text).to_owned(), text.span())
}

impl Reader<'_> {
    fn saga(&self, saga: &WrittenSaga) -> Result<Saga, Error> {
        let kind = self.token(&saga.kind)?;
        let plan = self.plan(saga)?;

        let mut definitions = Vec::new();
        let mut steps = BTreeMap::new();
        for (index, step) in (0..).zip(&saga.step) {
            definitions.push(self.step_definition(step)?);
            if let Some(participant) = self.participant(step)? {
                steps.insert(index, participant);
            }
        }

        self.check_unique(saga.guest.iter().map(|guest| &guest.name))?;
        let deadline = self.duration(saga.deadline.as_ref())?;
        let mut guests = Vec::new();
        for guest in &saga.guest {
            guests.push(self.guest(kind, guest)?);
        }

        let definition = SagaDefinition::new(kind, plan, deadline, definitions)
            .map_err(|error| self.error(&saga.kind, error))?;
        Ok(Saga {
            definition,
            steps,
            guests,
        })
    }

    fn plan(&self, saga: &WrittenSaga) -> Result<Plan, Error> {
        let mut drafts = Vec::new();
        for step in &saga.step {
            drafts.push(StepDraft {
                name: spanned(&step.name),
                triggers: step.on.iter().map(spanned).collect(),
                after: step.after.iter().map(spanned).collect(),
                output: spanned(&step.emits),
                rejection: step.rejects.as_ref().map(spanned),
                pivot: step.pivot,
                deadline: self.duration(step.deadline.as_ref())?,
            });
        }
        Plan::from_drafts(&spanned(&saga.kind), &drafts)
            .map_err(|(span, problem)| self.error_in(span, problem))
    }

    fn step_definition(&self, step: &WrittenStep) -> Result<StepDefinition, Error> {
        let mut triggers = Vec::new();
        for trigger in &step.on {
            triggers.push(self.event(trigger)?);
        }
        let definition = StepDefinition::new(triggers, self.event(&step.emits)?);
        match &step.rejects {
            Some(rejection) => Ok(definition.with_rejection(self.event(rejection)?)),
            None => Ok(definition),
        }
    }

    /// Returns `None` for a step that another service serves.
    fn participant(&self, step: &WrittenStep) -> Result<Option<Participant>, Error> {
        let forward = self.url(step.forward.as_ref())?;
        let compensate = self.url(step.compensate.as_ref())?;
        let complete = self.url(step.complete.as_ref())?;

        let Some(written_forward) = &step.forward else {
            return match step.compensate.as_ref().or(step.complete.as_ref()) {
                Some(stray) => Err(self.error(stray, "the step has no `forward`")),
                None => Ok(None),
            };
        };
        match &step.compensate {
            Some(written) if step.pivot && compensate.is_some() => {
                return Err(self.error(written, "the pivot cannot be undone"));
            }
            None if forward.is_some() => {
                let problem = "say how the step is undone: `compensate = \"URL\"`, or `\"none\"`";
                return Err(self.error(written_forward, problem));
            }
            _ => {}
        }

        Ok(Some(Participant {
            forward,
            compensate,
            complete,
            policy: self.policy(step)?,
        }))
    }

    fn policy(&self, step: &WrittenStep) -> Result<Policy, Error> {
        let mut policy = Policy::DEFAULT;
        if let Some(timeout) = self.duration(step.timeout.as_ref())? {
            policy.timeout = timeout;
        }
        if let Some(attempts) = step.attempts {
            policy.attempts = attempts.get();
        }
        if let Some(concurrency) = step.concurrency {
            policy.concurrency = concurrency.get();
        }
        Ok(policy)
    }

    fn guest(&self, kind: &str, guest: &WrittenGuest) -> Result<Guest, Error> {
        let name = self.token(&guest.name)?;
        Ok(Guest {
            name: name.into(),
            event: EventDefinition::untyped(&format!("guests.{kind}.{name}")),
            participant: Participant {
                forward: None,
                compensate: self.url(guest.compensate.as_ref())?,
                complete: self.url(guest.complete.as_ref())?,
                policy: Policy::DEFAULT,
            },
        })
    }

    fn check_unique<'t>(&self, names: impl Iterator<Item = &'t Text>) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        for name in names {
            if !seen.insert(trimmed(name)) {
                return Err(self.error(name, format_args!("{:?} is there twice", name.get_ref())));
            }
        }
        Ok(())
    }

    /// The name of a service, a kind of saga or a guest.
    fn token<'t>(&self, text: &'t Text) -> Result<&'t str, Error> {
        check_token(trimmed(text)).map_err(|error| self.error(text, error))?;
        Ok(trimmed(text))
    }

    fn event(&self, text: &Text) -> Result<EventDefinition, Error> {
        check_event_name(trimmed(text)).map_err(|error| self.error(text, error))?;
        Ok(EventDefinition::untyped(trimmed(text)))
    }

    fn duration(&self, text: Option<&Text>) -> Result<Option<Duration>, Error> {
        let Some(text) = text else {
            return Ok(None);
        };
        match parse_time_limit(text.get_ref()) {
            Ok(duration) => Ok(Some(duration)),
            Err(error) => Err(self.error(text, error)),
        }
    }

    /// `"none"` and `"echo"` stand for no call.
    fn url(&self, text: Option<&Text>) -> Result<Option<Url>, Error> {
        let Some(text) = text else {
            return Ok(None);
        };
        let word = trimmed(text);
        if word.eq_ignore_ascii_case("none") || word.eq_ignore_ascii_case("echo") {
            return Ok(None);
        }
        match Url::parse(text.get_ref()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Some(url)),
            _ => Err(self.error(text, "expected a URL that starts with http:// or https://")),
        }
    }

    fn error(&self, value: &Text, problem: impl Display) -> Error {
        self.error_in(value.span(), problem)
    }

    /// An error about the line on which these bytes begin.
    fn error_in(&self, bytes: Range<usize>, problem: impl Display) -> Error {
        let before = &self.text[..self.text.floor_char_boundary(bytes.start)];
        let index = before.matches('\n').count();
        let number = index + 1;
        let line = self.text.lines().nth(index).unwrap_or_default();

        let message = match line.split_once('=') {
            Some((key, _)) => format!("line {number}, key `{}`: {problem}", key.trim()),
            None => format!("line {number}: {problem}"),
        };
        Error::new(ErrorKind::InvalidSetting, message)
    }
}
