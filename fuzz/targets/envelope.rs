#![no_main]

use pavane::protocol::{Envelope, Timestamp, TrackedSaga};

/// A sound message, in which each line of the input replaces one header. The last line is the body.
const SOUND: [(&str, &str); 10] = [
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

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (lines, body) = text.rsplit_once('\n').unwrap_or((text, "{}"));
    let given = SOUND
        .iter()
        .map(|(name, _)| *name)
        .zip(lines.lines())
        .filter(|(_, value)| !value.is_empty());
    let Ok(event) = Envelope::read(
        SOUND.into_iter().chain(given),
        body.to_owned().into(),
        Timestamp::default(),
    ) else {
        return;
    };
    let mut track = TrackedSaga::new(event.saga.clone().unwrap());
    track.fold(&event);
    let _ = (track.status(), track.waiting_for(), track.state(0));
    let mut headers = Vec::new();
    event.write_headers(|name, value| headers.push((name, value)));
    let pairs = headers.iter().map(|(name, value)| (*name, value.as_str()));
    assert_eq!(
        Envelope::read(pairs, event.payload.body.0.clone(), Timestamp::default()),
        Ok(event)
    );
});
