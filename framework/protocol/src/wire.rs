//! An envelope as CloudEvents headers in binary mode. `docs/wire.md` describes them.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::str::FromStr;

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::trace::TraceHeaders;
use crate::{
    EmittingEntity, Envelope, EventId, Json, Payload, SagaRef, StepIndex, StepOutcome, StepSet,
    Timestamp, Trace, Version, check_id, check_token,
};

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// Why a message is not an event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{part} cannot be read: {problem}")]
pub struct WireError {
    part: &'static str,
    problem: String,
}

impl WireError {
    pub(crate) fn new(part: &'static str, problem: impl Display) -> Self {
        Self {
            part,
            problem: problem.to_string(),
        }
    }
}

/// Escapes an attribute for a header.
pub fn encode_attribute(value: &str) -> Cow<'_, str> {
    utf8_percent_encode(value, ESCAPED).into()
}

/// Reads an attribute from a header.
pub fn decode_attribute(value: &str) -> Result<Cow<'_, str>, std::str::Utf8Error> {
    let value = value.trim_ascii();
    match value
        .strip_prefix('"')
        .and_then(|value| value.strip_suffix('"'))
    {
        Some(quoted) => Ok(percent_decode_str(&unquote(quoted))
            .decode_utf8()?
            .into_owned()
            .into()),
        None if !value.contains('%') => Ok(value.into()),
        None => percent_decode_str(value).decode_utf8(),
    }
}

fn unquote(quoted: &str) -> String {
    let mut chars = quoted.chars();
    std::iter::from_fn(|| {
        chars.next().and_then(|char| {
            if char == '\\' {
                chars.next()
            } else {
                Some(char)
            }
        })
    })
    .collect()
}

/// The version of the wire. It rises only when a reader of the one before could misread any event.
const VERSION: u32 = 1;

const ATTRIBUTES: [&str; 19] = [
    "ce-pavaneversion",
    "ce-mustunderstand",
    "ce-datacontenttype",
    "ce-specversion",
    "ce-id",
    "ce-source",
    "ce-type",
    "ce-time",
    "ce-dataversion",
    "ce-fields",
    "ce-causationid",
    "ce-partitionkey",
    "ce-entity",
    "ce-subject",
    "ce-correlationid",
    "ce-saga",
    "traceparent",
    "tracestate",
    "baggage",
];

/// The values of the known headers, in the order of `ATTRIBUTES`.
struct Headers<'a>([Option<&'a str>; ATTRIBUTES.len()]);

/// Whether a message asks for a version of the wire, or an attribute, that this release does not know.
pub fn needs_newer_release<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> bool {
    Headers::new(pairs).check_understood().is_err()
}

impl<'a> Headers<'a> {
    fn new(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut headers = Self([None; ATTRIBUTES.len()]);
        for (name, value) in pairs {
            if let Some(at) = ATTRIBUTES
                .iter()
                .position(|known| known.eq_ignore_ascii_case(name))
            {
                headers.0[at] = Some(value);
            }
        }
        headers
    }

    /// Any other header that is unknown is passed over.
    fn check_understood(&self) -> Result<(), WireError> {
        self.optional("ce-pavaneversion", |text| match text.parse() {
            Ok(..=VERSION) => Ok(()),
            _ => Err(format!(
                "it is {text:?}, and this release of Pavane knows up to {VERSION}"
            )),
        })?;
        self.optional("ce-mustunderstand", |list| {
            let is_known = |name: &str| {
                ATTRIBUTES
                    .iter()
                    .any(|known| known.trim_start_matches("ce-").eq_ignore_ascii_case(name))
            };
            match list
                .split(',')
                .map(str::trim)
                .find(|name| !name.is_empty() && !is_known(name))
            {
                Some(name) => Err(format!(
                    "it names {name:?}, which this release of Pavane does not know"
                )),
                None => Ok(()),
            }
        })?;
        Ok(())
    }

    fn raw(&self, name: &str) -> Option<&'a str> {
        self.0[ATTRIBUTES.iter().position(|known| *known == name)?]
    }

    fn optional<T, E: Display>(
        &self,
        name: &'static str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, WireError> {
        let Some(value) = self.raw(name) else {
            return Ok(None);
        };
        let value = decode_attribute(value).map_err(|error| WireError::new(name, error))?;
        read(&value)
            .map(Some)
            .map_err(|error| WireError::new(name, error))
    }

    fn required<T, E: Display>(
        &self,
        name: &'static str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, WireError> {
        self.optional(name, read)?
            .ok_or_else(|| WireError::new(name, "the header is missing"))
    }
}

impl Envelope {
    /// Hands each header to `put`.
    pub fn write_headers(&self, mut put: impl FnMut(&'static str, String)) {
        put("ce-specversion", "1.0".into());
        put("ce-pavaneversion", VERSION.to_string());
        put("ce-datacontenttype", "application/json".into());
        put("ce-id", self.id.0.into());
        put("ce-source", encode_attribute(&self.source).into());
        put("ce-type", encode_attribute(&self.payload.name).into());
        put("ce-time", self.time.to_string());
        if self.payload.version != 1 {
            put("ce-dataversion", self.payload.version.to_string());
        }
        if !self.payload.fields.is_empty() {
            put("ce-fields", encode_attribute(&self.payload.fields).into());
        }
        if let Some(cause) = self.cause {
            put("ce-causationid", cause.0.into());
        }
        if let Some(to) = &self.to {
            put("ce-partitionkey", encode_attribute(to).into());
        }
        if let Some(EmittingEntity {
            entity,
            key,
            version,
        }) = &self.emitter
        {
            put(
                "ce-entity",
                format!("{entity};{version};{}", encode_attribute(key)),
            );
        }
        if let Some(saga) = &self.saga {
            put("ce-subject", encode_attribute(&saga.id).into());
            put("ce-correlationid", saga.run.0.into());
            put("ce-saga", write_saga(saga, self.outcome));
        }
        let Trace {
            parent,
            state,
            baggage,
        } = &self.trace;
        for (name, value) in [
            ("traceparent", parent),
            ("tracestate", state),
            ("baggage", baggage),
        ] {
            if !value.is_empty() {
                put(name, value.clone());
            }
        }
    }

    /// No fewer bytes than the event takes in a NATS message, found without encoding it.
    pub fn size_bound(&self) -> usize {
        /// The headers' names, and the values whose length is fixed or bounded by a name's.
        const FIXED_BYTES: usize = 1024;
        let saga = self.saga.as_ref();
        let texts = [
            saga.map(|saga| &saga.id),
            self.to.as_ref(),
            self.emitter.as_ref().map(|emitter| &emitter.key),
        ];
        let escaped: usize = texts
            .into_iter()
            .flatten()
            .chain([&self.payload.fields])
            .map(|text| 3 * text.len())
            .sum();
        let trace = self.trace.parent.len() + self.trace.state.len() + self.trace.baggage.len();
        FIXED_BYTES
            + escaped
            + trace
            + saga.map_or(0, |saga| saga.plan.as_str().len())
            + self.payload.body.0.len()
    }

    /// Reads a message. Header names may be in any case. An event with no time of its own gets `stored`, the broker's.
    pub fn read<'a>(
        pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
        body: Bytes,
        stored: Timestamp,
    ) -> Result<Self, WireError> {
        let mut trace = TraceHeaders::default();
        let headers = Headers::new(
            pairs
                .into_iter()
                .inspect(|(name, value)| trace.add(name, value)),
        );
        headers.check_understood()?;
        headers.required("ce-specversion", |text| {
            if text == "1.0" {
                Ok(())
            } else {
                Err("only 1.0 is known")
            }
        })?;
        let source: crate::Name = headers.required("ce-source", read_id)?;
        let event_id = |text: &str| {
            check_id(text).map(|()| {
                text.parse()
                    .unwrap_or_else(|_| EventId::derived(&source, text.as_bytes()))
            })
        };
        let (saga, outcome) = match headers.optional("ce-saga", read_saga)? {
            None => (None, None),
            Some((kind, plan, deadline, outcome)) => {
                let id = headers.required("ce-subject", read_id)?;
                let run = headers.required("ce-correlationid", str::parse)?;
                (
                    Some(SagaRef {
                        kind,
                        id,
                        run,
                        plan,
                        deadline,
                    }),
                    outcome,
                )
            }
        };
        Ok(Self {
            id: headers.required("ce-id", event_id)?,
            time: headers.optional("ce-time", str::parse)?.unwrap_or(stored),
            payload: Payload {
                name: headers.required("ce-type", read_id)?,
                version: headers.optional("ce-dataversion", str::parse)?.unwrap_or(1),
                body: Json(body),
                fields: headers
                    .optional("ce-fields", crate::Name::from_str)?
                    .unwrap_or_default(),
            },
            cause: headers.optional("ce-causationid", event_id)?,
            to: headers.optional("ce-partitionkey", read_id)?,
            emitter: headers.optional("ce-entity", |text| {
                read_emitter(text).ok_or("expected type;version;key")
            })?,
            trace: trace.into_trace(),
            source,
            saga,
            outcome,
        })
    }
}

fn read_id(text: &str) -> Result<crate::Name, crate::IdError> {
    check_id(text).map(|()| text.into())
}

fn read_emitter(text: &str) -> Option<EmittingEntity> {
    let mut parts = text.splitn(3, ';');
    let (entity, version, key) = (parts.next()?, parts.next()?, parts.next()?);
    check_token(entity).ok()?;
    Some(EmittingEntity {
        entity: entity.into(),
        version: Version(version.parse().ok()?),
        key: key.into(),
    })
}

fn write_saga(saga: &SagaRef, outcome: Option<(StepIndex, StepOutcome)>) -> String {
    let mut text = String::with_capacity(saga.plan.as_str().len() + 64);
    let _ = write!(text, "{};{};", saga.kind, saga.plan.as_str());
    if let Some(deadline) = saga.deadline {
        let _ = write!(text, "{}", deadline.micros());
    }
    let _ = match outcome {
        Some((
            step,
            StepOutcome::Succeeded {
                skipped,
                completing,
            },
        )) => {
            write!(
                text,
                ";{step};{};{:x}",
                if skipped { "skip" } else { "ok" },
                completing.0
            )
        }
        Some((step, StepOutcome::Rejected { begun })) => {
            write!(text, ";{step};no;{}", u8::from(begun))
        }
        None => Ok(()),
    };
    text
}

type SagaHeader = (
    crate::Name,
    crate::Plan,
    Option<Timestamp>,
    Option<(StepIndex, StepOutcome)>,
);

fn read_saga(text: &str) -> Result<SagaHeader, Box<dyn std::error::Error>> {
    let mut parts = text.splitn(6, ';');
    let [kind, plan, deadline, step, word, detail] =
        [(); 6].map(|()| parts.next().unwrap_or_default());
    check_token(kind)?;
    let plan = crate::Plan::from_str(plan)?;
    let deadline = if deadline.is_empty() {
        None
    } else {
        Some(Timestamp::from_micros(deadline.parse()?))
    };
    let mark = match word {
        "" if step.is_empty() => return Ok((kind.into(), plan, deadline, None)),
        "ok" | "skip" => StepOutcome::Succeeded {
            skipped: word == "skip",
            completing: StepSet(u64::from_str_radix(detail, 16)?),
        },
        "no" => StepOutcome::Rejected {
            begun: detail.parse::<u8>()? != 0,
        },
        _ => return Err("the outcome must be `ok`, `skip` or `no`".into()),
    };
    match step.parse()? {
        step if plan.all().contains(step) => Ok((kind.into(), plan, deadline, Some((step, mark)))),
        step => Err(format!("step {step} is not in the plan").into()),
    }
}
