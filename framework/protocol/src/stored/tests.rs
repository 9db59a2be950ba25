//! Tests of the stored formats, and of how they can grow.

use std::time::Duration;

use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use super::*;
use crate::{Owner, Participant, Plan, Timestamp, VerdictKind};

/// A type as a later release knows it, with one field that may be ignored and one that may not.
#[derive(Debug, Default, PartialEq)]
struct Grown {
    name: String,
    optional: Option<u64>,
    vital: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Grown")]
struct Grown1 {
    name: String,
    #[serde(skip)]
    optional: Option<u64>,
    #[serde(skip)]
    vital: Option<String>,
}

crate::bodies!(Grown1 => Grown, Owner1 => Owner, Participant1 => Participant);

impl Layout for Grown {
    type Body = Grown1;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(2, self.optional);
        fields.put(3, self.vital.as_ref());
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.optional = fields.take(2)?;
        self.vital = fields.take(3)?;
        Ok(())
    }
}

fn grown(optional: Option<u64>, vital: Option<&str>) -> Grown {
    Grown {
        name: "ab".into(),
        optional,
        vital: vital.map(String::from),
    }
}

#[test]
fn a_body_alone_is_format_1() {
    assert_eq!(decode(&[2, b'a', b'b']), Ok(grown(None, None)));
}

#[test]
fn a_reader_of_format_1_ignores_the_trailer() {
    assert_eq!(
        postcard::from_bytes(&encode(&grown(Some(7), None))),
        Ok("ab")
    );
}

#[test]
fn an_unknown_field_is_passed_over_unless_it_must_be_understood() {
    assert_eq!(
        decode::<String>(&encode(&grown(Some(7), None))),
        Ok("ab".into())
    );
    assert!(matches!(
        decode::<String>(&encode(&grown(None, Some("x")))),
        Err(DecodeError::Newer(_))
    ));
}

#[test]
fn a_whole_value_of_another_layout_is_newer_and_not_damaged() {
    assert!(matches!(
        decode::<bool>(&encode(&9u8)),
        Err(DecodeError::Newer(_))
    ));
}

#[test]
fn a_participants_verdict_is_stored_as_whether_it_is_a_commit() {
    let cases: [(Option<VerdictKind>, &[u8]); 3] = [
        (None, &[0]),
        (Some(VerdictKind::Abort), &[1, 0]),
        (Some(VerdictKind::Commit), &[1, 1]),
    ];
    for (verdict, verdict_bytes) in cases {
        let participant = Participant {
            verdict,
            ..Participant::default()
        };
        let body = SerializeAsWrap::<_, Participant1>::new(&participant);
        let expected = [&[0; 9], verdict_bytes, &[0; 3]].concat();
        assert_eq!(append(Vec::new(), &body), expected);
    }
}

#[test]
fn an_owners_deadline_is_stored_as_its_step_and_its_time() {
    let plan: Plan = "A@1".parse().unwrap();
    let deadline = Some(Timestamp::from_micros(7));
    let owner = Owner::new(&plan, false, deadline, Duration::ZERO, Timestamp::default());

    let deadlines = vec![(None, 7i64), (Some(0u8), 1000)];
    let expected = append(Vec::new(), &([0u8; 5], deadlines, [0u8; 3]));
    let body = SerializeAsWrap::<_, Owner1>::new(&owner);
    assert_eq!(append(Vec::new(), &body), expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_value_reads_back_the_same(name: String, optional: Option<u64>, vital: Option<String>) {
        let value = Grown { name, optional, vital };
        prop_assert_eq!(decode(&encode(&value)), Ok(value));
    }

    #[test]
    fn a_flipped_bit_is_noticed(number: u64, optional: Option<u64>, at: prop::sample::Index, bit in 0..8u8) {
        let mut bytes = encode(&(number, optional));
        let at = at.index(bytes.len());
        bytes[at] ^= 1 << bit;
        prop_assert!(matches!(decode::<(u64, Option<u64>)>(&bytes), Err(DecodeError::Damaged(_))));
    }
}
