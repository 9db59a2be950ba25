//! Writes an error and its causes as one line, for logs and for parked work.

use std::error::Error;

use sqlx::error::DatabaseError;

/// An error's message, followed by those of its causes that it does not already quote.
///
/// sqlx ends PostgreSQL's messages with "at line N". That is a line of PostgreSQL's own source
/// code, which readers take for a line of their SQL, so it is left out.
pub(crate) fn with_causes(error: &(dyn Error + 'static)) -> String {
    let answer = database_error(error);
    let message_of = |error: &dyn Error| without_source_line(error.to_string(), answer);

    let mut text = message_of(error);
    for cause in chain(error).skip(1) {
        let cause = message_of(cause);
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Wherever `text` quotes the database's answer with something after its message, cuts that off.
fn without_source_line(text: String, answer: Option<&dyn DatabaseError>) -> String {
    let Some(answer) = answer else {
        return text;
    };
    let quoted = answer.to_string();
    if quoted.starts_with(answer.message()) {
        text.replace(&quoted, answer.message())
    } else {
        text
    }
}

/// The database's own answer, if it is this error or one of its causes.
pub(super) fn database_error<'e>(
    error: &'e (dyn Error + 'static),
) -> Option<&'e dyn DatabaseError> {
    for cause in chain(error) {
        // This is the source of a `sqlx::Error`. That error itself is missing from the chain when
        // a transparent wrapper, such as `anyhow`'s, stands in for it.
        if let Some(answer) = cause.downcast_ref::<Box<dyn DatabaseError>>() {
            return Some(answer.as_ref());
        }
        if let Some(sqlx::Error::Database(answer)) = cause.downcast_ref() {
            return Some(answer.as_ref());
        }
    }
    None
}

/// The error, its source, the source of that, and so on.
fn chain<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
