//! The gateway's TOML file. Whatever is wrong with it is named by line and key.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pavane::__private::{EventInfo, Policy, SagaInfo, StepInfo};
use pavane::Error;
use pavane::ErrorKind;
use pavane::protocol::{
    Plan, StepDraft, StepIndex, check_event_name, check_token, parse_time_limit,
};
use reqwest::Url;
use serde::Deserialize;
use toml::Spanned;

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    service: Option<Text>,
    listen: Option<String>,
    url: Option<Text>,
    saga: Vec<WrittenSaga>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenSaga {
    kind: Text,
    deadline: Option<Text>,
    step: Vec<WrittenStep>,
    #[serde(default)]
    guest: Vec<WrittenGuest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenStep {
    name: Text,
    on: Vec<Text>,
    #[serde(default)]
    after: Vec<Text>,
    emits: Text,
    rejects: Option<Text>,
    #[serde(default)]
    pivot: bool,
    deadline: Option<Text>,
    forward: Option<Text>,
    compensate: Option<Text>,
    complete: Option<Text>,
    timeout: Option<Text>,
    attempts: Option<std::num::NonZeroU32>,
    concurrency: Option<std::num::NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenGuest {
    name: Text,
    compensate: Option<Text>,
    complete: Option<Text>,
}

/// A checked gateway file.
pub struct File {
    pub(crate) service: String,
    pub(crate) listen: String,
    pub(crate) url: Option<String>,
    pub(crate) sagas: Arc<[Saga]>,
}

pub(crate) struct Saga {
    pub info: &'static SagaInfo,
    pub steps: Vec<(StepIndex, Participant)>,
    /// Each with its name, and the event under which what it joined with is kept.
    pub guests: Vec<(&'static str, EventInfo, Participant)>,
}

pub(crate) struct Participant {
    /// With none, the step succeeds with the body of its first trigger.
    pub forward: Option<Url>,
    pub compensate: Option<Url>,
    pub complete: Option<Url>,
    pub policy: Policy,
}

/// The source, for errors. They never quote a URL, which may hold a password.
struct Source<'a>(&'a str);

fn leak(text: &str) -> &'static str {
    String::from(text).leak()
}

impl File {
    /// Reads the file's text. What it describes stays in memory for the life of the process.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let source = Source(text);
        let written: Written = toml::from_str(text)
            .map_err(|error| source.error(error.span().unwrap_or(0..0), error.message().trim()))?;
        source.unique(written.saga.iter().map(|saga| &saga.kind))?;
        Ok(Self {
            service: written
                .service
                .as_ref()
                .map_or(Ok("gateway"), |name| source.token(name))?
                .into(),
            listen: written.listen.unwrap_or("127.0.0.1:8070".into()),
            url: source
                .url(written.url.as_ref())?
                .map(|url| url.as_str().trim_end_matches('/').into()),
            sagas: written
                .saga
                .iter()
                .map(|saga| source.saga(saga))
                .collect::<Result<_, _>>()?,
        })
    }

    /// Every URL that the gateway may call.
    pub(crate) fn urls(&self) -> impl Iterator<Item = &Url> {
        let steps = self.sagas.iter().flat_map(|saga| {
            saga.steps
                .iter()
                .map(|(_, step)| step)
                .chain(saga.guests.iter().map(|(.., guest)| guest))
        });
        steps
            .flat_map(|it| [&it.forward, &it.compensate, &it.complete])
            .flatten()
    }
}

impl Source<'_> {
    fn error(&self, span: Range<usize>, problem: impl std::fmt::Display) -> Error {
        let number = self.0[..self.0.floor_char_boundary(span.start)]
            .matches('\n')
            .count();
        let key = self
            .0
            .lines()
            .nth(number)
            .and_then(|line| line.split_once('='))
            .map(|(key, _)| format!(", key `{}`", key.trim()));
        Error::new(
            ErrorKind::InvalidSetting,
            format!("line {}{}: {problem}", number + 1, key.unwrap_or_default()),
        )
    }

    fn refuse<T>(&self, at: &Text, problem: impl std::fmt::Display) -> Result<T, Error> {
        Err(self.error(at.span(), problem))
    }

    fn token(&self, text: &Text) -> Result<&'static str, Error> {
        check_token(text.get_ref().trim()).map_or_else(
            |error| self.refuse(text, error),
            |()| Ok(leak(text.get_ref().trim())),
        )
    }

    fn unique<'t>(&self, names: impl Iterator<Item = &'t Text>) -> Result<(), Error> {
        let mut seen = std::collections::BTreeSet::new();
        let twice = { names }.find(|name| !seen.insert(name.get_ref().trim()));
        twice.map_or(Ok(()), |name| {
            self.refuse(name, format_args!("{:?} is there twice", name.get_ref()))
        })
    }

    fn event(&self, text: &Text) -> Result<EventInfo, Error> {
        let name = text.get_ref().trim();
        check_event_name(name).map_or_else(
            |error| self.refuse(text, error),
            |()| Ok(EventInfo::untyped(leak(name))),
        )
    }

    fn duration(&self, text: Option<&Text>) -> Result<Option<Duration>, Error> {
        let read = |text: &Text| {
            parse_time_limit(text.get_ref()).or_else(|error| self.refuse(text, error))
        };
        text.map(read).transpose()
    }

    /// `"none"` and `"echo"` stand for no call.
    fn url(&self, text: Option<&Text>) -> Result<Option<Url>, Error> {
        let Some(text) = text.filter(|text| {
            !["none", "echo"]
                .iter()
                .any(|word| text.get_ref().trim().eq_ignore_ascii_case(word))
        }) else {
            return Ok(None);
        };
        match Url::parse(text.get_ref()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Some(url)),
            _ => self.refuse(text, "expected a URL that starts with http:// or https://"),
        }
    }

    fn saga(&self, saga: &WrittenSaga) -> Result<Saga, Error> {
        let (kind, plan) = (self.token(&saga.kind)?, self.plan(saga)?);
        let (mut infos, mut steps) = (Vec::new(), Vec::new());
        for (at, step) in (0..).zip(&saga.step) {
            let triggers = step
                .on
                .iter()
                .map(|event| self.event(event))
                .collect::<Result<Vec<_>, _>>()?
                .leak();
            let rejection = step
                .rejects
                .as_ref()
                .map(|event| self.event(event))
                .transpose()?;
            infos.push(StepInfo {
                triggers,
                output: self.event(&step.emits)?,
                rejection,
                child: None,
            });
            steps.extend(self.participant(step)?.map(|participant| (at, participant)));
        }
        self.unique(saga.guest.iter().map(|guest| &guest.name))?;
        let guests = saga.guest.iter().map(|guest| {
            let (name, compensate, complete) = (
                self.token(&guest.name)?,
                self.url(guest.compensate.as_ref())?,
                self.url(guest.complete.as_ref())?,
            );
            let joined = EventInfo::untyped(leak(&format!("guests.{kind}.{name}")));
            Ok((
                name,
                joined,
                Participant {
                    forward: None,
                    compensate,
                    complete,
                    policy: Policy::DEFAULT,
                },
            ))
        });
        let (has_pivot, can_reject) = (
            plan.pivot().is_some(),
            infos.iter().any(|step| step.rejection.is_some()),
        );
        let info = SagaInfo {
            kind,
            plan: leak(plan.as_str()),
            deadline: self.duration(saga.deadline.as_ref())?,
            has_pivot,
            can_reject,
            steps: infos.leak(),
        };
        Ok(Saga {
            info: Box::leak(info.into()),
            steps,
            guests: guests.collect::<Result<_, Error>>()?,
        })
    }

    fn plan(&self, saga: &WrittenSaga) -> Result<Plan, Error> {
        let word = |text: &Text| (text.get_ref().trim().to_owned(), text.span());
        let drafts = saga.step.iter().map(|step| {
            Ok(StepDraft {
                name: word(&step.name),
                triggers: step.on.iter().map(word).collect(),
                after: step.after.iter().map(word).collect(),
                output: word(&step.emits),
                rejection: step.rejects.as_ref().map(word),
                pivot: step.pivot,
                deadline: self.duration(step.deadline.as_ref())?,
            })
        });
        let drafts = drafts.collect::<Result<Vec<_>, Error>>()?;
        Plan::from_drafts(&word(&saga.kind), &drafts)
            .map_err(|(span, problem)| self.error(span, problem))
    }

    /// `None` for a step that another service serves.
    fn participant(&self, step: &WrittenStep) -> Result<Option<Participant>, Error> {
        let (forward, compensate, complete) = (
            self.url(step.forward.as_ref())?,
            self.url(step.compensate.as_ref())?,
            self.url(step.complete.as_ref())?,
        );
        match (&step.forward, &step.compensate) {
            (None, _) => {
                return step
                    .compensate
                    .as_ref()
                    .or(step.complete.as_ref())
                    .map_or(Ok(None), |key| {
                        self.refuse(key, "the step has no `forward`")
                    });
            }
            (Some(_), Some(key)) if step.pivot && compensate.is_some() => {
                return self.refuse(key, "the pivot cannot be undone");
            }
            (Some(key), None) if forward.is_some() => {
                return self.refuse(
                    key,
                    "say how the step is undone: `compensate = \"URL\"`, or `\"none\"`",
                );
            }
            _ => {}
        }
        let default = Policy::DEFAULT;
        let policy = Policy {
            timeout: self
                .duration(step.timeout.as_ref())?
                .unwrap_or(default.timeout),
            attempts: step.attempts.map_or(default.attempts, Into::into),
            concurrency: step.concurrency.map_or(default.concurrency, Into::into),
            ..default
        };
        Ok(Some(Participant {
            forward,
            compensate,
            complete,
            policy,
        }))
    }
}
