//! Canonical JSON: one spelling for each value, so that equal values have equal hashes.
//!
//! Stores hold hashes of each form below, so none of them may change.

use pavane_protocol::{Json, JsonTree};
use serde_json::value::RawValue;
use serde_json::{Number, Value};
use xxhash_rust::xxh3::xxh3_128;

/// The JSON of a value, with the keys of every object in order.
pub(crate) fn sorted(mut value: Value) -> String {
    value.sort_all_objects();
    value.to_string()
}

/// A digest of JSON in which spacing, the order of keys, escapes and the spelling of a number do
/// not count. Every digit of a number does, which a `Value` could not keep.
pub(super) fn exact_digest(body: &Json) -> serde_json::Result<u128> {
    digest(body, exact_spelling)
}

/// The digest that release 0.1.0 stored, which read each number as a 64-bit integer or a rounded
/// float.
pub(super) fn digest_of_first_release(body: &Json) -> Option<u128> {
    digest(body, rounded_spelling).ok()
}

/// `spell` gives the canonical spelling of a number, or `None` to leave it as it is written.
fn digest(body: &Json, spell: fn(&str) -> Option<String>) -> serde_json::Result<u128> {
    let mut tree = JsonTree::parse(body)?;
    tree.visit(&mut |value| {
        let Some(text) = value.text() else { return };
        let JsonTree::Scalar(raw) = value else { return };
        if raw.get().starts_with('"') {
            *value = JsonTree::string(&text);
        } else if let Some(spelling) = spell(&text)
            && let Ok(number) = RawValue::from_string(spelling)
        {
            *raw = number;
        }
    });
    Ok(xxh3_128(&tree.to_json().0))
}

/// A number as `digits` times ten to the power of `exponent`.
#[derive(PartialEq)]
struct Decimal {
    sign: &'static str,
    digits: String,
    exponent: i64,
}

impl Decimal {
    fn parse(number: &str) -> Option<Self> {
        let sign = if number.starts_with('-') { "-" } else { "" };
        let number = &number[sign.len()..];
        let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let exponent = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64;
        Some(Self {
            sign,
            digits: [whole, fraction].concat(),
            exponent,
        })
    }

    /// The same number without zeros at either end of its digits, so that equal numbers are equal.
    fn trimmed(self) -> Self {
        let significant = self.digits.trim_matches('0');
        if significant.is_empty() {
            return Self {
                sign: "",
                digits: "0".into(),
                exponent: 0,
            };
        }
        let trailing_zeros = self.digits.len() - self.digits.trim_end_matches('0').len();
        Self {
            sign: self.sign,
            digits: significant.into(),
            exponent: self.exponent + trailing_zeros as i64,
        }
    }
}

fn is_64_bit_integer(number: &str) -> bool {
    number.parse::<u64>().is_ok() || number.parse::<i64>().is_ok_and(|number| number < 0)
}

/// The one spelling of a number. It is `serde_json`'s own wherever that loses nothing.
fn exact_spelling(number: &str) -> Option<String> {
    const MOST_DIGITS_IN_64_BITS: i64 = 20;

    let decimal = Decimal::parse(number)?.trimmed();
    let Decimal {
        sign,
        digits,
        exponent,
    } = &decimal;

    if *exponent < 0 {
        let float = Value::from(number.parse::<f64>().ok()?).to_string();
        if Decimal::parse(&float).is_some_and(|float| float.trimmed() == decimal) {
            return Some(float);
        }
    } else if *exponent < MOST_DIGITS_IN_64_BITS {
        let integer = format!("{sign}{digits}{}", "0".repeat(*exponent as usize));
        if is_64_bit_integer(&integer) {
            return Some(integer);
        }
    }
    // `serde_json` never writes a capital E, so no rounded number is spelled like this.
    Some(format!("{sign}{digits}E{exponent}"))
}

/// Reads a number as `serde_json` does without its `float_roundtrip` feature: it takes the digits
/// that fit 64 bits, and scales them once.
fn rounded_spelling(number: &str) -> Option<String> {
    if is_64_bit_integer(number) {
        return None;
    }
    let Decimal {
        sign,
        digits,
        mut exponent,
    } = Decimal::parse(number)?;

    let mut significand = 0u64;
    for (index, digit) in digits.bytes().enumerate() {
        let tens = significand.checked_mul(10);
        let Some(longer) = tens.and_then(|tens| tens.checked_add((digit - b'0').into())) else {
            exponent += (digits.len() - index) as i64;
            break;
        };
        significand = longer;
    }

    let power: f64 = format!("1e{}", exponent.abs()).parse().ok()?;
    let magnitude = if exponent < 0 {
        significand as f64 / power
    } else {
        significand as f64 * power
    };
    let float = if sign.is_empty() {
        magnitude
    } else {
        -magnitude
    };
    Some(Number::from_f64(float)?.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(body: &str) -> u128 {
        exact_digest(&Json(body.to_owned().into())).unwrap()
    }

    #[test]
    fn the_spelling_of_a_request_does_not_count() {
        let same = [
            (
                r#"{"a":1,"b":[true,null]}"#,
                "\u{feff}{ \"b\": [true, null],\n \"a\": 1 }",
            ),
            (r#"{"é":"a/é"}"#, r#"{"\u00e9":"a\/\u00E9"}"#),
            ("[5,1200,0,0.5,-1.25]", "[5.0,1.2e3,-0.0,50E-2,-1.2500]"),
            ("100000000000000000000000", "1e23"),
        ];
        for (one, other) in same {
            assert_eq!(of(one), of(other), "{one} and {other}");
        }
    }

    #[test]
    fn every_digit_and_the_order_of_a_list_count() {
        let different = [
            ("100000000000000000000", "100000000000000000001"),
            ("0.1", "0.10000000000000000001"),
            ("1e-999", "2e-999"),
            ("1", "-1"),
            ("1", r#""1""#),
            ("[1,2]", "[2,1]"),
            ("{}", r#"{"a":null}"#),
        ];
        for (one, other) in different {
            assert_ne!(of(one), of(other), "{one} and {other}");
        }
    }

    #[test]
    fn an_ordinary_request_has_the_digest_that_the_first_release_gave_it() {
        let first_release = xxh3_128(br#"{"cents":-5,"name":"Ann","rate":9.99}"#);
        assert_eq!(
            of(r#"{"name": "Ann", "rate": 9.99, "cents": -5}"#),
            first_release
        );
    }

    #[test]
    fn the_first_releases_rounding_is_reproduced() {
        let body = Json(
            "[55.393536131272924,31.704939908360842,5.0,-0,1e3,-7,123456789012345678901234567890]"
                .into(),
        );
        assert_eq!(
            digest_of_first_release(&body),
            Some(xxh3_128(
                b"[55.39353613127293,31.70493990836084,5.0,-0.0,1000.0,-7,1.2345678901234568e+29]"
            ))
        );
    }
}
