//! Pins the bytes that the first release wrote for the journal and for a store's identity.

use pavane_protocol::Version;
use uuid::Uuid;

use super::Identity;
use super::frame::{Entry, Frame};
use crate::record::format::pinning::{assert_pinned, pin_body};
use crate::store::{OutboxRow, SentMark};

#[test]
fn a_journal_entry_keeps_its_bytes() {
    let rows = vec![OutboxRow {
        id: Version(3),
        body: "b".into(),
    }];
    assert_pinned(
        &Entry::Rows {
            sent: vec![SentMark {
                row: Version(1),
                sequence: 2,
            }],
            rows,
        },
        "0001010201030162",
    );
    assert_pinned(&Entry::Ids(vec![Version(1)]), "010101");
    assert_pinned(&Entry::Begin, "02");
    assert_pinned(&Entry::Records("r".into()), "030172");
    assert_pinned(
        &Entry::End {
            is_whole: true,
            has_sql: false,
        },
        "040100",
    );
}

#[test]
fn a_frame_and_a_stores_identity_keep_their_bytes() {
    let store = format!("10{}", "07".repeat(16));
    let frame: Frame = pin_body(&format!("01{store}0501000162"));
    assert_eq!(
        (frame.store, frame.count, frame.writer.is_none()),
        (Uuid::from_bytes([7; 16]), 5, true)
    );
    let identity: Identity = pin_body(&format!("03612e62{store}01{store}0506070108120100"));
    assert_eq!(identity.count, 5);
}
