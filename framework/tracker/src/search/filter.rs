//! Validates the text of a search's filters.

use pavane::Error;
use pavane::protocol::{RunId, Status};
use uuid::Uuid;

use crate::api::{MAX_PAGE_SIZE, Search};
use crate::tables::runs::search_term;
use crate::time::{TIME_OR_AGE, first_id_at, time_or_age};

const DEFAULT_LIMIT: usize = 100;

/// What a search asks for. `None` matches every saga.
pub struct Filter<'a> {
    pub kind: Option<&'a str>,
    pub status: Option<Status>,
    /// The start of a search term.
    pub prefix: Option<Vec<u8>>,
    /// The name of a step that the saga waits for.
    pub awaits: Option<&'a str>,
    /// The lowest id that a run may have.
    pub from: Uuid,
    /// The id that a run's must be below.
    pub until: Uuid,
    /// How many sagas the page holds. It is at least 1.
    pub limit: usize,
}

impl<'a> Filter<'a> {
    pub fn parse(search: &'a Search) -> Result<Self, Error> {
        let status = non_empty(&search.status).map(parse_status).transpose()?;
        let limit = match non_empty(&search.limit) {
            Some(text) => parse_limit(text)?,
            None => DEFAULT_LIMIT,
        };

        let mut from = Uuid::nil();
        let mut until = Uuid::max();
        if let Some(text) = non_empty(&search.cursor) {
            until = parse_cursor(text)?.0;
        }
        if let Some(text) = non_empty(&search.since) {
            from = parse_time("since", text)?;
        }
        if let Some(text) = non_empty(&search.until) {
            until = until.min(parse_time("until", text)?);
        }

        Ok(Self {
            kind: non_empty(&search.kind),
            status,
            prefix: non_empty(&search.q).map(search_term),
            awaits: non_empty(&search.awaits),
            from,
            until,
            limit,
        })
    }

    pub fn allows_kind(&self, kind: &str) -> bool {
        self.kind
            .is_none_or(|wanted| wanted.eq_ignore_ascii_case(kind))
    }

    pub fn allows_status(&self, status: Status) -> bool {
        let is_settled = matches!(status, Status::Completed | Status::Compensated);
        if is_settled && self.awaits.is_some() {
            return false;
        }
        self.status.is_none_or(|wanted| wanted == status)
    }
}

fn non_empty(text: &str) -> Option<&str> {
    match text.trim() {
        "" => None,
        text => Some(text),
    }
}

fn parse_status(text: &str) -> Result<Status, Error> {
    let word = text.replace([' ', '-'], "_");
    for &status in Status::ALL {
        if status.as_str().eq_ignore_ascii_case(&word) {
            return Ok(status);
        }
    }
    let words: Vec<&str> = Status::ALL.iter().map(|status| status.as_str()).collect();
    let expected = format!("one of {}", words.join(", "));
    Err(invalid("status", text, &expected))
}

fn parse_limit(text: &str) -> Result<usize, Error> {
    match text.parse() {
        Ok(limit @ 1..=MAX_PAGE_SIZE) => Ok(limit),
        _ => Err(invalid("limit", text, &format!("1 to {MAX_PAGE_SIZE}"))),
    }
}

fn parse_cursor(text: &str) -> Result<RunId, Error> {
    text.parse()
        .map_err(|_| invalid("cursor", text, "the `next` of an earlier answer"))
}

/// Reads a time, as the lowest id of a run that started then.
fn parse_time(name: &str, text: &str) -> Result<Uuid, Error> {
    let time = time_or_age(text).map_err(|_| invalid(name, text, TIME_OR_AGE))?;
    Ok(first_id_at(time))
}

fn invalid(name: &str, text: &str, expected: &str) -> Error {
    Error::Invalid(format!("{name} is {text:?}, and must be {expected}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_read_in_any_case_and_with_any_separator() {
        for text in ["needs_attention", "Needs attention", "NEEDS-ATTENTION"] {
            assert_eq!(parse_status(text), Ok(Status::NeedsAttention));
        }
    }

    #[test]
    fn a_limit_outside_its_range_is_refused_with_the_range() {
        assert_eq!(parse_limit("1000"), Ok(1000));
        for text in ["0", "1001", "-1", "many"] {
            let message = format!("limit is {text:?}, and must be 1 to 1000");
            assert_eq!(parse_limit(text), Err(Error::Invalid(message)));
        }
    }
}
