//! The part that the store's and the bus's errors have in common.

use std::fmt;
use std::sync::Arc;

use super::error::{Error, ErrorKind, Source};

/// A message, and the library's error that it tells of, if there is one. The message includes what
/// that error says. A plain text converts into a cause with `into`.
#[derive(Clone)]
pub(crate) struct Cause {
    message: String,
    source: Option<Source>,
}

impl Cause {
    pub fn new(message: String, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self {
            message,
            source: Some(Arc::new(source)),
        }
    }

    /// A cause that reads as its source does.
    pub fn of(source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::new(source.to_string(), source)
    }

    /// Puts `context` before the message.
    pub fn context(mut self, context: &str) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Puts a sentence that says what to do after the message.
    pub fn advise(mut self, advice: &str) -> Self {
        self.message = format!("{}. {advice}", self.message);
        self
    }

    pub fn into_error(self, kind: ErrorKind) -> Error {
        let error = Error::new(kind, self.message);
        match self.source {
            Some(source) => error.with_shared_source(source),
            None => error,
        }
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self {
            message,
            source: None,
        }
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Leaves the source out, because the details of a database's error can quote a user's rows.
impl fmt::Debug for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, formatter)
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        self.message == other.message
    }
}

impl std::error::Error for Cause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let source = self.source.as_deref()?;
        Some(source)
    }
}
