//! A NATS message, and the event in it.

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName, HeaderValue, Subject};
use bytes::Bytes;
use pavane_protocol::{Envelope, Timestamp, Trace};

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub subject: Subject,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Message {
    pub fn subject_of(namespace: &str, name: &str) -> String {
        [namespace, ".event.", name].concat()
    }

    pub fn of(namespace: &str, event: &Envelope) -> Self {
        let mut message = Self::plain(
            Self::subject_of(namespace, &event.payload.name),
            event.id,
            event.payload.body.0.clone(),
        );
        // `insert` would copy the text. Only trace context is not escaped, and one with a line break is no use.
        event.write_headers(|name, value| {
            HeaderValue::try_from(value)
                .into_iter()
                .for_each(|value| message.headers.insert(HeaderName::from_static(name), value))
        });
        message
    }

    pub fn plain(subject: String, id: impl ToString, body: Bytes) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_MESSAGE_ID, id.to_string());
        Self {
            subject: subject.into(),
            headers,
            body,
        }
    }

    /// Gives the message another `Nats-Msg-Id`. A running server remembers the id of one that was deleted, and would
    /// drop its replacement as a duplicate.
    pub fn salted(mut self, salt: Option<u64>) -> Self {
        if let Some((salt, id)) =
            salt.and_then(|salt| Some((salt, self.headers.get(NATS_MESSAGE_ID)?)))
        {
            self.headers.insert(NATS_MESSAGE_ID, format!("{id}.{salt}"));
        }
        self
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers
            .iter()
            .filter_map(|(name, values)| Some((name.as_ref(), values.first()?.as_str())))
    }

    /// As [`Self::pairs`], with every value of a header that is repeated.
    pub fn all_pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().flat_map(|(name, values)| {
            values
                .iter()
                .map(move |value| (name.as_ref(), value.as_str()))
        })
    }

    /// The event in a message of Pavane's own stream.
    pub fn event(&self, stored: Timestamp) -> Result<Envelope, String> {
        let mut event = Envelope::read(self.pairs(), self.body.clone(), stored)
            .map_err(|error| error.to_string())?;
        // Only the trace's lists may be spread over several headers.
        if self.headers.iter().any(|(_, values)| values.len() > 1) {
            event.trace = Trace::from_headers(self.all_pairs());
        }
        // Permissions are by subject, so an event must not claim a name that it was not published under.
        match self.subject.splitn(3, '.').nth(2) {
            Some(name) if name == event.payload.name => Ok(event),
            _ => Err(format!(
                "ce-type is {:?}, which is not the name in the subject",
                event.payload.name
            )),
        }
    }
}

/// Whether a filter with NATS wildcards matches a subject.
pub(crate) fn subject_matches(filter: &str, subject: &str) -> bool {
    let (mut filter, mut subject) = (filter.as_bytes(), subject.as_bytes());
    loop {
        let same = filter
            .iter()
            .zip(subject)
            .take_while(|&(wanted, byte)| wanted == byte && *wanted != b'*')
            .count();
        let starts_word = same == 0 || filter[same - 1] == b'.';
        match (&filter[same..], &subject[same..]) {
            ([], rest) => return rest.is_empty(),
            ([b'>'], [_, ..]) => return starts_word,
            ([b'*', after @ ..], rest @ [_, ..])
                if starts_word && matches!(after, [] | [b'.', ..]) =>
            {
                (filter, subject) = (
                    after,
                    &rest[rest.iter().take_while(|&&byte| byte != b'.').count()..],
                );
            }
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_filter_matches_word_by_word(
            filter in r"((a|ab|\*)\.){0,2}(a|ab|\*|>)",
            subject in r"((a|ab|\*)\.){0,2}(a|ab|\*|>)",
        ) {
            let [filter_words, subject_words] = [&filter, &subject].map(|text| Vec::from_iter(text.split('.')));
            prop_assert_eq!(super::subject_matches(&filter, &subject), by_words(&filter_words, &subject_words));
        }
    }
}
