//! The `.bin` files are rows that release 0.1 wrote for the shop.

use pavane::protocol::{Status, StepSet, StepState};

use super::*;

const TRACK: &[u8] = include_bytes!("track-1.bin");
const EVENTS: &[u8] = include_bytes!("events-1.bin");
const MANIFEST: &[u8] = include_bytes!("manifest-1.bin");
const PARKED: &[u8] =
    b"\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x07\x04desk\x0brent.Charge\x03\0\x02no\x14\x0a\x01\x04rent\x01a\x0473ff";

/// What the value's blob has after the body, in hexadecimal. The body must be the one that release
/// 0.1 reads.
fn trailer<T: Stored>(value: T, body: &[u8]) -> String {
    let blob = value.encode();
    hex::encode(blob.strip_prefix(body).expect("the body has changed"))
}

#[test]
fn a_track_keeps_its_body_and_has_its_discarded_steps_in_the_trailer() {
    let mut track = TrackedSaga::decode(TRACK).unwrap();
    assert_eq!(
        (track.saga.id.as_str(), track.status()),
        ("order-6", Status::Compensated)
    );
    assert_eq!(
        [0, 1, 2].map(|step| track.state(step)),
        [
            StepState::Compensated,
            StepState::Rejected,
            StepState::Cancelled
        ]
    );
    assert_eq!(trailer(track.clone(), TRACK), "0214d30c5f");

    track.discarded = StepSet::of(0);
    assert_eq!(trailer(track.clone(), TRACK), "020201011d9c2304");
    assert_eq!(TrackedSaga::decode(&track.clone().encode()), Ok(track));
}

#[test]
fn events_keep_their_body() {
    let events = Vec::<Envelope>::decode(EVENTS).unwrap();
    assert_eq!(
        (events[0].payload.name.as_str(), &*events[0].payload.body.0),
        ("shipping.refused", &br#"{"country":"AQ"}"#[..])
    );
    assert_eq!(trailer(events, EVENTS), "02474854ff");
}

#[test]
fn parked_work_is_stored_with_a_bare_job_and_read_with_its_parking() {
    let item = ParkedItem::decode(PARKED).unwrap();
    assert_eq!((item.service.as_str(), item.attempts), ("desk", 20));
    assert_eq!(
        item.job,
        "73ff.compensate.00000000-0000-0000-0000-000000000007"
    );
    assert_eq!(trailer(item, PARKED), "02ce77a256");
}

#[test]
fn a_manifest_keeps_its_body_and_has_its_contracts_in_the_trailer() {
    let mut manifest = Manifest::decode(MANIFEST).unwrap();
    assert_eq!(manifest.output("checkout.Ship").unwrap(), "shipping.booked");
    assert_eq!(manifest.handlers[0].contract, None);
    assert_eq!(trailer(manifest.clone(), MANIFEST), "0266f88bab");

    let contract =
        r#"{"complete":true,"compensate":false,"is_final":false,"listens_for":{"A":["a"]}}"#;
    manifest.handlers[0].contract = Some(serde_json::from_str(contract).unwrap());
    assert_eq!(
        trailer(manifest.clone(), MANIFEST),
        format!("02025251{}044d04e9", hex::encode(format!("[{contract}]")))
    );
    assert_eq!(Manifest::decode(&manifest.clone().encode()), Ok(manifest));
}

#[test]
fn a_damaged_row_is_said_to_be_damaged() {
    let mut blob = TrackedSaga::decode(TRACK).unwrap().encode();
    blob[12] ^= 1;
    assert!(matches!(TrackedSaga::decode(&blob), Err(Error::Damaged(_))));
}
