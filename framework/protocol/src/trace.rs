//! W3C trace context and baggage, and how they are read from a message's headers.

use serde::{Deserialize, Serialize};

use crate::decode_attribute;

/// The most `baggage` or `tracestate` that is kept. The W3C asks that this much baggage is passed
/// on, and any more could make an event too large to send.
const MAX_LIST_BYTES: usize = 8192;
/// The length of a `traceparent` of version 00. A later version may append fields.
const PARENT_BYTES: usize = 55;

/// W3C trace context and baggage, as their headers spell them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    /// `traceparent`, or empty.
    pub parent: String,
    /// `tracestate`, or empty.
    pub state: String,
    /// `baggage`, or empty.
    pub baggage: String,
}

impl Trace {
    /// Reads the trace from all of a message's headers, whose names may be in any case.
    ///
    /// If there is no valid `traceparent`, the `ce-traceparent` of the CloudEvents tracing
    /// extension is used.
    pub fn from_headers<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut headers = TraceHeaders::default();
        for (name, value) in pairs {
            headers.add(name, value);
        }
        headers.into_trace()
    }

    /// The trace's id, in hexadecimal.
    pub fn id(&self) -> Option<&str> {
        let id = self.parent.split('-').nth(1)?;
        if id.len() != 32 || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        Some(id)
    }
}

/// Collects the headers that carry a trace.
#[derive(Default)]
pub(crate) struct TraceHeaders {
    /// From `traceparent` and `tracestate`.
    plain: Context,
    /// From `ce-traceparent` and `ce-tracestate`.
    cloud_event: Context,
    baggage: String,
}

#[derive(Default)]
struct Context {
    parent: Parent,
    state: String,
}

/// What a message has for one `traceparent` header.
#[derive(Default)]
enum Parent {
    #[default]
    Missing,
    Valid(String),
    /// The header is malformed or repeated.
    Invalid,
}

impl TraceHeaders {
    /// Takes in any header of a message, and ignores it unless it carries a trace.
    pub fn add(&mut self, name: &str, value: &str) {
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        if is("traceparent") {
            self.plain.add_parent(value);
        } else if is("tracestate") {
            extend_list(&mut self.plain.state, value);
        } else if is("baggage") {
            extend_list(&mut self.baggage, value);
        } else if is("ce-traceparent") {
            let value = decode_attribute(value).unwrap_or_default();
            self.cloud_event.add_parent(&value);
        } else if is("ce-tracestate") {
            let value = decode_attribute(value).unwrap_or_default();
            extend_list(&mut self.cloud_event.state, &value);
        }
    }

    /// A `tracestate` is kept only with its valid `traceparent`. Baggage is kept in any case.
    pub fn into_trace(self) -> Trace {
        for context in [self.plain, self.cloud_event] {
            if let Parent::Valid(parent) = context.parent {
                return Trace {
                    parent,
                    state: context.state,
                    baggage: self.baggage,
                };
            }
        }
        Trace {
            baggage: self.baggage,
            ..Trace::default()
        }
    }
}

impl Context {
    fn add_parent(&mut self, value: &str) {
        if matches!(self.parent, Parent::Missing)
            && let Some(parent) = parse_parent(value.trim_ascii())
        {
            self.parent = Parent::Valid(parent);
        } else {
            self.parent = Parent::Invalid;
        }
    }
}

/// Validates a `traceparent` of any version, and returns it in the form of version 00.
fn parse_parent(value: &str) -> Option<String> {
    let mut fields = value.split('-');
    let version = fields.next()?;
    let trace_id = fields.next()?;
    let parent_id = fields.next()?;
    let flags = fields.next()?;
    if !is_hex(version, 2) || !is_id(trace_id, 32) || !is_id(parent_id, 16) || !is_hex(flags, 2) {
        return None;
    }

    match version {
        "00" if value.len() == PARENT_BYTES => Some(value.into()),
        // Version 00 allows no further fields, and the W3C forbids version ff.
        "00" | "ff" => None,
        // Of a later version's flags, only `sampled` has a known meaning.
        _ => {
            let sampled = u8::from_str_radix(flags, 16).ok()? & 1;
            Some(format!("00-{trace_id}-{parent_id}-{sampled:02x}"))
        }
    }
}

/// Whether a field is exactly this many digits of lower-case hexadecimal.
fn is_hex(field: &str, digits: usize) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    field.len() == digits && field.bytes().all(is_digit)
}

/// An id that is all zeros is invalid.
fn is_id(field: &str, digits: usize) -> bool {
    is_hex(field, digits) && field.bytes().any(|byte| byte != b'0')
}

/// Appends a header's members to a list, since repeated headers make one list. A member that is
/// malformed or does not fit is dropped whole.
fn extend_list(list: &mut String, header: &str) {
    let is_printable = |byte| matches!(byte, b' '..=b'~' | b'\t');
    for member in header.split(',').map(str::trim_ascii) {
        let is_valid = member.contains('=') && member.bytes().all(is_printable);
        let comma = if list.is_empty() { "" } else { "," };
        let fits = list.len() + comma.len() + member.len() <= MAX_LIST_BYTES;
        if is_valid && fits {
            list.push_str(comma);
            list.push_str(member);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";

    #[test]
    fn an_invalid_parent_is_dropped_with_its_state_and_the_baggage_stays() {
        let invalid = [
            PARENT.to_uppercase(),
            PARENT.replacen("00", "ff", 1),
            PARENT.replacen("00", "0", 1),
            PARENT.replacen("0123", "123", 1),
            PARENT.replace("-0123456789abcdef-", "-0000000000000000-"),
            PARENT.replace("0123456789abcdef0123456789abcdef", &"0".repeat(32)),
            format!("{PARENT}-"),
            format!("{PARENT}0"),
            String::new(),
        ];
        for parent in invalid {
            let trace = Trace::from_headers([
                ("traceparent", &*parent),
                ("tracestate", "a=1"),
                ("baggage", "b=2"),
            ]);
            assert_eq!(
                trace,
                Trace {
                    baggage: "b=2".into(),
                    ..Trace::default()
                },
                "{parent}"
            );
        }
        assert_eq!(
            Trace::from_headers([("traceparent", PARENT); 2]),
            Trace::default()
        );
    }

    #[test]
    fn a_later_version_is_read_as_far_as_it_is_known() {
        let later = "7c-0123456789abcdef0123456789abcdef-0123456789abcdef-09-more";
        assert_eq!(Trace::from_headers([("TraceParent", later)]).parent, PARENT);
    }

    #[test]
    fn repeated_lists_are_joined_in_order() {
        let trace = Trace::from_headers([
            ("tracestate", "z=1 ,\t,y=2"),
            ("baggage", "token=YQ==;ttl=5"),
            ("traceparent", PARENT),
            ("Tracestate", ""),
            ("tracestate", "x=3"),
            ("BAGGAGE", "share=5%25, bad=\u{e9}"),
        ]);
        assert_eq!(
            (&*trace.state, &*trace.baggage),
            ("z=1,y=2,x=3", "token=YQ==;ttl=5,share=5%25")
        );
    }

    #[test]
    fn baggage_past_the_limit_loses_whole_members_only() {
        let fits = format!("a={}", "x".repeat(MAX_LIST_BYTES - 6));
        let header = format!("{fits},long=one,c=3,d=4");
        assert_eq!(
            Trace::from_headers([("baggage", &*header)]).baggage,
            format!("{fits},c=3")
        );
    }

    #[test]
    fn the_cloud_events_extension_counts_where_the_plain_header_is_missing() {
        let extension = [("ce-traceparent", PARENT), ("ce-tracestate", "a=b%20c")];
        let trace = Trace::from_headers(extension);
        assert_eq!((&*trace.parent, &*trace.state), (PARENT, "a=b c"));

        let own = PARENT.replace("abcdef", "fedcba");
        let trace = Trace::from_headers(extension.into_iter().chain([("traceparent", &*own)]));
        assert_eq!((trace.parent, &*trace.state), (own, ""));
    }
}
