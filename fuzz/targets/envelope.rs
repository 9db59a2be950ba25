//! Checks that no message makes the reader or the tracker panic, and that every event which is
//! read can be written and read back unchanged.

#![no_main]

use pavane::protocol::{Envelope, Timestamp, TrackedSaga};

/// The headers of a valid message. Starting from these gets the fuzzer past the first checks.
const VALID_HEADERS: [(&str, &str); 10] = [
    ("ce-saga", "checkout;A,B:1;;1;ok;0"),
    ("ce-type", "a.pavane.saga.checkout.aborted"),
    ("ce-time", "2030-01-01T00:00:00Z"),
    ("ce-entity", "stock;1;tea"),
    ("ce-subject", "order"),
    ("ce-fields", "!card"),
    ("ce-id", "1"),
    ("ce-source", "a"),
    ("ce-correlationid", "01b8dad1-b467-7016-b6c3-96380866c741"),
    ("ce-specversion", "1.0"),
];

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Some(event) = read_event(input) {
        track(&event);
        assert_reads_back(&event);
    }
});

/// The last line of the input is the body. Each line before it replaces the value of one header,
/// unless the line is empty.
fn read_event(input: &str) -> Option<Envelope> {
    let (lines, body) = input.rsplit_once('\n').unwrap_or((input, "{}"));
    let mut headers = VALID_HEADERS.to_vec();
    for ((_, value), line) in headers.iter_mut().zip(lines.lines()) {
        if !line.is_empty() {
            *value = line;
        }
    }
    Envelope::read(headers, body.to_owned().into(), Timestamp::default()).ok()
}

fn track(event: &Envelope) {
    let mut tracked = TrackedSaga::new(event.saga.clone().unwrap());
    tracked.fold(event);

    // Any answer will do, as long as there is no panic.
    tracked.status();
    tracked.waiting_for();
    tracked.state(0);
}

fn assert_reads_back(event: &Envelope) {
    let mut headers = Vec::new();
    event.write_headers(|name, value| headers.push((name, value)));

    let pairs = headers.iter().map(|(name, value)| (*name, value.as_str()));
    let again = Envelope::read(pairs, event.payload.body.0.clone(), Timestamp::default());
    assert_eq!(again.as_ref(), Ok(event));
}
