//! Events as headers.

use pavane_protocol::{
    EmittingEntity, Envelope, Timestamp, Version, WireError, decode_attribute, encode_attribute,
    needs_newer_release,
};
use proptest::prelude::*;

use crate::fixtures::{aborted_saga, seeded};

fn write(event: &Envelope) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    event.write_headers(|name, value| headers.push((name.into(), value)));
    headers
}

fn read(headers: &[(String, String)]) -> Result<Envelope, WireError> {
    let pairs = headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()));
    Envelope::read(pairs, "{}".into(), Timestamp::default())
}

/// Reads a message that has the unknown header `ce-tenant`, and one more header.
fn read_with(name: &str, value: &str) -> Result<Envelope, WireError> {
    let headers = [
        ("ce-specversion", "1.0"),
        ("ce-id", "1"),
        ("ce-source", "shop"),
        ("ce-type", "paid"),
        ("ce-tenant", "a"),
        (name, value),
    ];
    let event = Envelope::read(headers, "{}".into(), Timestamp::default());
    assert_eq!(event.is_err(), needs_newer_release(headers));
    event
}

#[test]
fn attributes_follow_the_cloudevents_binding() {
    assert_eq!(
        encode_attribute("Euro € 😀"),
        "Euro%20%E2%82%AC%20%F0%9F%98%80"
    );
    assert_eq!(decode_attribute("Euro%20%e2%82%ac").unwrap(), "Euro €");
    assert_eq!(decode_attribute(r#""a \"b\" %41""#).unwrap(), r#"a "b" A"#);
    assert!(decode_attribute("%C0%A0").is_err());
}

#[test]
fn an_unreadable_message_names_the_header_at_fault() {
    let invalid = [
        ("ce-saga", "checkout;A,B:2;"),
        ("ce-saga", "checkout;A;;7;ok;0"),
        ("ce-time", "today"),
        ("ce-correlationid", "7"),
        ("ce-subject", ""),
        ("ce-specversion", "0.3"),
    ];
    for (name, value) in invalid {
        let mut headers = write(&aborted_saga()[0]);
        headers.push((name.into(), value.into()));

        let error = read(&headers).unwrap_err();
        assert!(error.to_string().starts_with(name), "{error}");
    }
}

#[test]
fn an_unknown_header_is_ignored_unless_it_must_be_understood() {
    read_with("CE-MustUnderstand", "Saga, traceparent").unwrap();

    let error = read_with("ce-mustunderstand", "saga,tenant").unwrap_err();
    assert!(error.to_string().contains(r#"names "tenant""#), "{error}");
}

#[test]
fn a_newer_version_of_the_wire_is_refused() {
    read_with("ce-pavaneversion", "1").unwrap();

    let error = read_with("ce-pavaneversion", "2").unwrap_err();
    assert!(error.to_string().contains("knows up to 1"), "{error}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_id_survives_the_wire_in_any_header_case(
        id in "(?s).{1,60}",
        key in "(?s).{1,60}",
        is_upper_case: bool,
    ) {
        let mut event = aborted_saga().remove(1);
        event.saga.as_mut().unwrap().id = id.into();
        event.to = Some(key.as_str().into());
        event.emitter = Some(EmittingEntity {
            entity: "stock".into(),
            key: key.into(),
            version: Version(7),
        });

        let mut headers = write(&event);
        // NATS adds a first line, the header `Nats-Msg-Id`, and separators to each header.
        let mut size = 64;
        for (name, value) in &mut headers {
            prop_assert!(value.bytes().all(|byte| byte.is_ascii_graphic()));
            size += name.len() + ": ".len() + value.len() + "\r\n".len();
            if is_upper_case {
                name.make_ascii_uppercase();
            }
        }

        prop_assert!(size <= event.size_bound());
        prop_assert_eq!(read(&headers), Ok(event));
    }
}
