//! The structure of event names, which tells a user's events from Pavane's own.

use compact_str::format_compact;

use crate::Name;

/// The second word in the name of each of Pavane's own events.
const PAVANE: &str = "pavane";
// The third word, for the events that are not notices.
const SAGA: &str = "saga";
const VERDICT: &str = "verdict";
const OPERATOR_COMMAND: &str = "order";

/// What an event's name says about it.
///
/// The names of Pavane's own events start with their source, so that one NATS permission covers all
/// of them for a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic<'a> {
    /// A user's event, with its whole name.
    User(&'a str),
    /// `<source>.pavane.saga.<kind>.<signal>` carries a [`Signal`](crate::Signal), or a list of
    /// [forgotten](Topic::FORGOTTEN) runs.
    Saga {
        /// The saga's kind.
        kind: &'a str,
        /// See [`Signal::name`](crate::Signal::name).
        signal: &'a str,
    },
    /// `<source>.pavane.verdict.<kind>` is a reminder: a
    /// [`Signal::Verdict`](crate::Signal::Verdict) that is published again, for steps and guests
    /// only.
    Verdict(&'a str),
    /// `<source>.pavane.order.<service>` carries an [`OperatorCommand`](crate::OperatorCommand) to
    /// that service.
    OperatorCommand(&'a str),
    /// `<source>.pavane.<notice>` carries a [`Notice`](crate::Notice).
    Notice(&'a str),
}

impl<'a> Topic<'a> {
    /// The last word of the event that lists the runs whose records may now be deleted.
    pub const FORGOTTEN: &'static str = "forgotten";

    /// Reads an event's name.
    pub fn of(name: &'a str) -> Self {
        let mut words = name.splitn(5, '.').skip(1);
        if words.next() != Some(PAVANE) {
            return Self::User(name);
        }
        let category = words.next().unwrap_or_default();
        match (category, words.next(), words.next()) {
            (SAGA, Some(kind), Some(signal)) => Self::Saga { kind, signal },
            (VERDICT, Some(kind), None) => Self::Verdict(kind),
            (OPERATOR_COMMAND, Some(service), None) => Self::OperatorCommand(service),
            _ => Self::Notice(category),
        }
    }

    /// Whether the event is one of Pavane's own.
    pub fn is_internal(self) -> bool {
        !matches!(self, Self::User(_))
    }

    /// The name under which the service `source` publishes the event.
    pub fn name(self, source: &str) -> Name {
        match self {
            Self::User(name) => name.into(),
            Self::Saga { kind, signal } => {
                format_compact!("{source}.{PAVANE}.{SAGA}.{kind}.{signal}")
            }
            Self::Verdict(kind) => format_compact!("{source}.{PAVANE}.{VERDICT}.{kind}"),
            Self::OperatorCommand(service) => {
                format_compact!("{source}.{PAVANE}.{OPERATOR_COMMAND}.{service}")
            }
            Self::Notice(notice) => format_compact!("{source}.{PAVANE}.{notice}"),
        }
    }

    /// The NATS filter that matches the event from any source.
    pub fn filter(self) -> Name {
        self.name("*")
    }
}
