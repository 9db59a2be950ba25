//! Subjects, and the filters with wildcards that match them.

use std::collections::BTreeSet;

/// The filter that matches every subject.
pub(super) const EVERY_SUBJECT: &str = ">";

/// Whether a filter matches a subject. In a filter, the word `*` stands for any one word, and a
/// last word `>` for one word or more.
///
/// It compares bytes and does not split into words, because the simulator calls it for each message
/// and each filter.
pub(crate) fn subject_matches(filter: &str, subject: &str) -> bool {
    let mut filter = filter.as_bytes();
    let mut subject = subject.as_bytes();
    loop {
        let same = filter
            .iter()
            .zip(subject)
            .take_while(|&(wanted, byte)| wanted == byte && *wanted != b'*')
            .count();
        let starts_word = same == 0 || filter[same - 1] == b'.';
        filter = &filter[same..];
        subject = &subject[same..];

        match filter {
            [] => return subject.is_empty(),
            _ if subject.is_empty() || !starts_word => return false,
            [b'>'] => return true,
            [b'*'] | [b'*', b'.', ..] => {
                let word_length = subject.iter().take_while(|&&byte| byte != b'.').count();
                filter = &filter[1..];
                subject = &subject[word_length..];
            }
            _ => return false,
        }
    }
}

/// The filters of both sets, less those that another one covers. NATS refuses a consumer that has
/// such a pair.
pub(super) fn merge_filters(
    existing: &BTreeSet<String>,
    wanted: &BTreeSet<String>,
) -> BTreeSet<String> {
    let all = existing | wanted;
    let is_covered = |filter: &String| {
        all.iter()
            .any(|other| other != filter && covers(other, filter))
    };
    all.iter()
        .filter(|filter| !is_covered(filter))
        .cloned()
        .collect()
}

/// Whether `wide` matches every subject that `narrow` matches.
fn covers(wide: &str, narrow: &str) -> bool {
    // A `*` would match the word `>`, but not all that this word stands for.
    subject_matches(wide, narrow) && (wide.ends_with('>') || !narrow.ends_with('>'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filters(filters: &[&str]) -> BTreeSet<String> {
        filters.iter().map(|filter| filter.to_string()).collect()
    }

    #[test]
    fn merging_drops_only_the_filters_that_another_covers() {
        let merged = merge_filters(&filters(&["a.b", "c.d"]), &filters(&["a.*", "e"]));
        assert_eq!(merged, filters(&["a.*", "c.d", "e"]));

        let merged = merge_filters(&filters(&["a.>"]), &filters(&["a.*"]));
        assert_eq!(merged, filters(&["a.>"]));
    }

    /// The plain way to match, which the fast one must agree with.
    fn by_words(filter: &[&str], subject: &[&str]) -> bool {
        match (filter, subject) {
            ([], []) | ([">"], [_, ..]) => true,
            ([wanted, filter @ ..], [word, subject @ ..]) => {
                (*wanted == "*" || wanted == word) && by_words(filter, subject)
            }
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            cases: 2000,
            ..Default::default()
        })]

        #[test]
        fn a_filter_matches_word_by_word(
            filter in r"((a|ab|\*)\.){0,2}(a|ab|\*|>)",
            subject in r"((a|ab|\*)\.){0,2}(a|ab|\*|>)",
        ) {
            let filter_words: Vec<&str> = filter.split('.').collect();
            let subject_words: Vec<&str> = subject.split('.').collect();
            let expected = by_words(&filter_words, &subject_words);
            prop_assert_eq!(subject_matches(&filter, &subject), expected);
        }
    }
}
