//! Moves W3C baggage between its header and an OpenTelemetry context.
//!
//! The SDK's propagator cuts a value at an `=`, does not escape `%`, and shuffles the members.
//! Here, a member that the program has not changed is passed on exactly as it came.

use std::borrow::Cow;

use opentelemetry::Context;
use opentelemetry::baggage::{Baggage, BaggageExt};
use pavane_protocol::Trace;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

const ESCAPED: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b',')
    .add(b';')
    .add(b'\\')
    .add(b'%');

/// The header that a context's baggage was read from.
struct Received(String);

/// One `key=value;properties` of the header, with its value decoded.
struct Member<'a> {
    key: &'a str,
    value: Cow<'a, str>,
    properties: &'a str,
}

impl<'a> Member<'a> {
    fn read(text: &'a str) -> Option<Self> {
        let (pair, properties) = text.split_once(';').unwrap_or((text, ""));
        let (key, value) = pair.split_once('=')?;
        let value = percent_decode_str(value.trim()).decode_utf8_lossy();
        Some(Self {
            key: key.trim(),
            value,
            properties: properties.trim(),
        })
    }
}

fn read(header: &str) -> Baggage {
    let mut baggage = Baggage::new();
    for member in header.split(',').filter_map(Member::read) {
        baggage.insert_with_metadata(
            member.key.to_owned(),
            member.value.into_owned(),
            member.properties,
        );
    }
    baggage
}

/// Gives the context the baggage in this header.
pub(super) fn attach(context: Context, header: &str) -> Context {
    if header.is_empty() {
        return context;
    }
    context
        .with_baggage(read(header))
        .with_value(Received(header.into()))
}

/// The header for the context's baggage: the members that are unchanged as they came, and then the
/// new and changed ones.
pub(super) fn header(context: &Context) -> String {
    let now = context.baggage();
    if now.is_empty() {
        return String::new();
    }
    let received = context.get::<Received>().map_or("", |received| &received.0);
    let before = read(received);
    let is_unchanged = |key: &str| now.get_with_metadata(key) == before.get_with_metadata(key);

    let mut changed = Vec::new();
    for (key, (value, properties)) in now {
        if is_unchanged(key.as_str()) {
            continue;
        }
        let value = utf8_percent_encode(value.as_str(), ESCAPED);
        changed.push(match properties.as_str() {
            "" => format!("{key}={value}"),
            properties => format!("{key}={value};{properties}"),
        });
    }
    changed.sort();

    let kept = received
        .split(',')
        .filter(|text| Member::read(text).is_some_and(|member| is_unchanged(member.key)));
    let members = kept.chain(changed.iter().map(String::as_str));
    Trace::from_headers(members.map(|member| ("baggage", member))).baggage
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "z=YQ==,share=100%2525,sum=1%2B1;unit=a%3Bb,a=1,a=2";

    #[test]
    fn values_are_decoded_for_the_program_and_passed_on_as_they_came() {
        let context = attach(Context::new(), HEADER);
        let value = |key| context.baggage().get(key).unwrap().to_string();
        assert_eq!(["z", "share", "sum"].map(value), ["YQ==", "100%25", "1+1"]);
        assert_eq!(header(&context), HEADER);
    }

    #[test]
    fn what_the_program_adds_changes_or_removes_is_passed_on() {
        let mut baggage = read(HEADER);
        baggage.remove("a");
        baggage.insert("share", "5%, or so");
        baggage.insert("city", "Köln");
        let context = attach(Context::new(), HEADER).with_baggage(baggage);
        assert_eq!(
            header(&context),
            "z=YQ==,sum=1%2B1;unit=a%3Bb,city=K%C3%B6ln,share=5%25%2C%20or%20so"
        );
    }
}
