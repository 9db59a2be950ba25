//! The id of a foreign message that is identified by a JSON number too long for 64 bits.

use std::collections::BTreeMap;

use pavane_protocol::Json;
use serde_json::Number;
use serde_json::value::RawValue;

/// No two numbers with at most this many significant digits round to the same `f64`.
const EXACT_DIGITS: usize = 15;

/// The id for the number at `pointer`, which `serde_json` has read as the float `rounded`.
///
/// Stores hold ids that release 0.1.0 made from the float. So the float stays the id if the number
/// has at most [`EXACT_DIGITS`] significant digits, or the same digits as the float. Otherwise the
/// id is the number as it was written.
pub(super) fn id(body: &Json, pointer: &str, rounded: &Number) -> Result<String, String> {
    let written = written_at(body, pointer)
        .ok_or_else(|| format!("the number at {pointer} cannot be read"))?;
    let rounded = rounded.to_string();
    let digits = significant_digits(written);
    if digits.len() <= EXACT_DIGITS || digits == significant_digits(&rounded) {
        Ok(rounded)
    } else {
        Ok(written.into())
    }
}

/// The value at a JSON pointer, as the publisher wrote it.
fn written_at<'a>(body: &'a Json, pointer: &str) -> Option<&'a str> {
    let mut text = body.parse::<&RawValue>().ok()?.get();
    for token in pointer.split('/').skip(1) {
        text = member(text, token)?;
    }
    Some(text)
}

/// The member of a JSON array or object that one token of a JSON pointer names.
fn member<'a>(container: &'a str, token: &str) -> Option<&'a str> {
    if container.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(container).ok()?;
        let index: usize = token.parse().ok()?;
        Some(items.get(index)?.get())
    } else {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(container).ok()?;
        let name = token.replace("~1", "/").replace("~0", "~");
        Some(fields.get(&name)?.get())
    }
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::bus::{Message, StoredMessage};
    use crate::foreign::IdRule;

    const POINTER: &str = "/a~1b/1/id";

    fn id_by(rule: IdRule, number: impl std::fmt::Display) -> String {
        let body = format!(r#" {{"id": 0, "a/b": [{{}}, {{ "id" : {number} }}]}}"#);
        let stored = StoredMessage::new(
            1,
            Default::default(),
            Message::plain("theirs".into(), "", body.into()),
        );
        rule.read(&stored, None).unwrap().unwrap().id
    }

    fn id(number: impl std::fmt::Display) -> String {
        id_by(IdRule::Field(POINTER.into()), number)
    }

    #[test]
    fn a_number_that_survives_rounding_keeps_the_id_that_stores_hold() {
        let numbers = [
            "7",
            "-7",
            "18446744073709551615",
            "1.50",
            "1e3",
            "1700000000.123456",
            "100000000000000000000",
        ];
        for number in numbers {
            assert_eq!(
                id(number),
                id_by(IdRule::RoundedField(POINTER.into()), number)
            );
        }
        assert_eq!(id("7"), "7");
        assert_eq!(id("1.50"), "1.5");
        assert_eq!(id("1e3"), "1000.0");
    }

    #[test]
    fn a_long_number_is_identified_by_all_of_its_digits() {
        assert_eq!(id("18446744073709551617"), "18446744073709551617");
        assert_eq!(id("1700000000.1234567891"), "1700000000.1234567891");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn neighbouring_numbers_never_share_an_id(
            head in any::<i64>(),
            zeros in 0..19u32,
            step in 1..1000i128,
        ) {
            let number = i128::from(head) * 10i128.pow(zeros);
            prop_assert_ne!(id(number), id(number + step));
        }
    }
}
