//! What a participant answered, and what that means for its step.

use std::time::{Duration, SystemTime};

use pavane::dynamic::{Answer, EventDefinition, StepDefinition};
use pavane::protocol::Json;
use pavane::{Failure, Payload, Result};
use reqwest::header::{CONTENT_TYPE, DATE, HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use serde_json::json;
use serde_json::value::RawValue;

/// No larger answer could become an event.
const MAX_ANSWER_BYTES: usize = 8 << 20;
/// How much of a participant's error is quoted in the failure.
const QUOTED_BYTES: usize = 200;
/// A status alone cannot mean a rejection, since web frameworks answer 422 by themselves to a
/// request that they cannot read.
const OUTCOME_HEADER: &str = "pavane-outcome";
/// A `Retry-After` uses no attempt, so one of zero would make a busy loop.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A wrong clock or unit must not put a refund off for years.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// A participant's whole HTTP response.
pub struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Reply {
    pub async fn read(mut response: Response) -> Result<Self> {
        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(reqwest::Error::without_url)?
        {
            body.extend(chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return pavane::fatal(format_args!("the answer is over {MAX_ANSWER_BYTES} bytes"));
            }
        }
        Ok(Self {
            status: response.status(),
            headers: std::mem::take(response.headers_mut()),
            body,
        })
    }

    /// What the reply means. `step` is set for a step's forward call, and `sent` are the events
    /// that the call held.
    pub fn answer(&self, step: Option<&StepDefinition>, sent: &[Payload]) -> Result<Answer> {
        if self.status.is_success() && self.says_rejected() {
            return self.park("a rejection must have the status 422", sent);
        }
        match (self.status.as_u16(), step) {
            (200 | 201 | 204, Some(step)) => Ok(Answer::Succeeded(self.event(&step.output, sent)?)),
            (200 | 201 | 204, None) => Ok(Answer::Done),
            (202, Some(_)) => Ok(Answer::Waits),
            (422, _) => self.rejection(step, sent),
            (202 | 429 | 503, _) if let Some(pause) = self.retry_after() => {
                Err(Failure::retry_after(pause, self.describe(sent)))
            }
            _ => Err(Failure::retry(self.describe(sent))),
        }
    }

    /// What a 422 means.
    fn rejection(&self, step: Option<&StepDefinition>, sent: &[Payload]) -> Result<Answer> {
        let Some(rejection) = step.and_then(|step| step.rejection.as_ref()) else {
            return self.park("this call cannot reject", sent);
        };
        if !self.says_rejected() {
            let problem = "a 422 is a rejection only with the header `Pavane-Outcome: rejected`";
            return self.park(problem, sent);
        }
        Ok(Answer::Rejected(self.event(rejection, sent)?))
    }

    fn park(&self, problem: &str, sent: &[Payload]) -> Result<Answer> {
        pavane::fatal(format_args!("{problem}: {}", self.describe(sent)))
    }

    fn says_rejected(&self) -> bool {
        self.header(OUTCOME_HEADER)
            .is_some_and(|outcome| outcome.eq_ignore_ascii_case("rejected"))
    }

    fn header(&self, name: &str) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().ok()?.trim())
    }

    /// The reply's body as an event. JSON is passed on byte for byte. Any other body, such as the
    /// `OK` of many web frameworks, becomes `{"text": ..}`.
    fn event(&self, definition: &EventDefinition, sent: &[Payload]) -> Result<Payload> {
        if self.body.trim_ascii().is_empty() {
            return Ok(derived_event(definition, Json("{}".into()), sent));
        }

        let body = Json(self.body.clone().into());
        if self.claims_json() || body.parse::<&RawValue>().is_ok() {
            let event = derived_event(definition, body, sent);
            definition.check(&event)?;
            return Ok(event);
        }

        let wrapped = Json::of(&json!({ "text": String::from_utf8_lossy(&self.body) }))?;
        let mut event = derived_event(definition, wrapped, sent);
        // The text may quote the request.
        if event.has_secrets() {
            event.mark_secret("text");
        }
        Ok(event)
    }

    fn claims_json(&self) -> bool {
        let content_type = self
            .header(CONTENT_TYPE.as_str())
            .unwrap_or_default()
            .to_lowercase();
        let media_type = content_type.split(';').next().unwrap_or_default().trim();
        media_type == "application/json" || media_type.ends_with("+json")
    }

    /// The pause that the participant asks for. A date is compared with the reply's own `Date`, so
    /// that the two machines' clocks need not agree.
    fn retry_after(&self) -> Option<Duration> {
        let value = self.header(RETRY_AFTER.as_str())?;
        if value.is_empty() {
            return None;
        }

        let pause = if value.bytes().all(|byte| byte.is_ascii_digit()) {
            // Only a number that is too large fails to parse.
            value.parse().map_or(LONGEST_PAUSE, Duration::from_secs)
        } else {
            let due = httpdate::parse_http_date(value).ok()?;
            let now = self.date().unwrap_or_else(SystemTime::now);
            due.duration_since(now).unwrap_or_default()
        };
        Some(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    fn date(&self) -> Option<SystemTime> {
        httpdate::parse_http_date(self.header(DATE.as_str())?).ok()
    }

    /// The reply, for the message of a failure.
    ///
    /// An error's body often repeats the request, in an encoding of its own that masking would
    /// miss. So the body is not quoted if the request held a secret.
    fn describe(&self, sent: &[Payload]) -> String {
        let status = self.status;
        if sent.iter().any(Payload::has_secrets) {
            return format!(
                "the participant answered {status}, with a body that is not shown since it may \
                 quote a secret"
            );
        }
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(QUOTED_BYTES)]);
        format!("the participant answered {status}: {start}")
    }
}

/// An event that is made from earlier ones. A field that is secret in any of those stays secret.
pub fn derived_event(definition: &EventDefinition, body: Json, earlier: &[Payload]) -> Payload {
    let mut event = definition.payload(body);
    for field in earlier.iter().flat_map(Payload::secret_fields) {
        event.mark_secret(field);
    }
    event
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(headers: &[(&'static str, &str)], body: &str) -> Reply {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        Reply {
            status: StatusCode::OK,
            headers,
            body: body.into(),
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_within_bounds() {
        let cases = [
            ("120", Some(120)),
            ("0", Some(1)),
            ("99999999999999999999999", Some(3600)),
            ("Fri, 02 Jan 2004 10:00:45 GMT", Some(45)),
            ("Friday, 02-Jan-04 10:02:00 GMT", Some(120)),
            ("Thu, 01 Jan 2004 00:00:00 GMT", Some(1)),
            ("Sat, 01 Jan 2050 00:00:00 GMT", Some(3600)),
            ("-5", None),
            ("soon", None),
            ("", None),
        ];
        for (value, seconds) in cases {
            let reply = reply(
                &[
                    ("retry-after", value),
                    ("date", "Fri, 02 Jan 2004 10:00:00 GMT"),
                ],
                "",
            );
            assert_eq!(
                reply.retry_after(),
                seconds.map(Duration::from_secs),
                "{value:?}"
            );
        }
    }

    #[test]
    fn text_is_wrapped_and_json_is_kept_unless_it_is_broken() {
        let body = |content_type, body| {
            let event = reply(&[("content-type", content_type)], body)
                .event(&EventDefinition::untyped("done"), &[]);
            event.ok().map(|event| event.body.0)
        };
        assert_eq!(body("text/plain", "OK").unwrap(), r#"{"text":"OK"}"#);
        assert_eq!(
            body("text/html", r#"{ "n": 1.0 }"#).unwrap(),
            r#"{ "n": 1.0 }"#
        );
        assert_eq!(body("application/json", " ").unwrap(), "{}");
        assert_eq!(body("Application/JSON; charset=utf-8", r#"{"n":"#), None);
    }

    #[test]
    fn text_is_secret_if_the_call_held_a_secret() {
        let mut sent = Payload::new("asked", Json(r#"{"pin":"1234"}"#.into()));
        sent.mark_secret("pin");
        let mut event = reply(&[], "unlocked with 1234")
            .event(&EventDefinition::untyped("done"), &[sent])
            .unwrap();
        event.mask();
        assert_eq!(event.body.0, r#"{"text":"•••"}"#);
    }
}
