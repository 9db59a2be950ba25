//! Refuses a foreign subscription that is described wrongly, or that does not suit its stream.

use super::{Foreign, IdRule, ReadFrom};
use crate::bus::{Retention, StreamState};
use crate::handler::registry::Registry;
use crate::{Error, ErrorKind};

impl Foreign {
    /// Checks this subscription against the service's handlers, and against `all` of its
    /// subscriptions.
    pub(crate) fn check(&self, all: &[Self], registry: &Registry) -> Result<(), Error> {
        let refuse = |problem: String| Err(Error::new(ErrorKind::InvalidDefinition, problem));
        let stream = &self.stream;
        let event = &self.event.name;

        if !is_stream_name(stream) {
            return refuse(format!("{stream:?} is not the name of a stream"));
        }
        if !registry.reactions.contains_key(event) {
            return refuse(format!(
                "`{event}` is read from {stream}, and has no `#[on]` handler"
            ));
        }
        if all
            .iter()
            .filter(|other| self.shares_consumer_with(other))
            .count()
            > 1
        {
            return refuse(format!(
                "`{event}` is read from {stream} twice: use one subject with wildcards, or an \
                 event type for each"
            ));
        }
        if let IdRule::Field(pointer) = &self.id_rule
            && !pointer.starts_with('/')
        {
            return refuse(format!(
                "the field that identifies `{event}` must be a JSON pointer, such as \"/id\""
            ));
        }
        Ok(())
    }

    fn shares_consumer_with(&self, other: &Self) -> bool {
        self.stream == other.stream && self.consumer_suffix() == other.consumer_suffix()
    }

    /// Refuses a stream that this subscription would harm, or could never read.
    pub(crate) fn check_stream(&self, state: &StreamState) -> Result<(), Error> {
        if state.retention != Retention::WorkQueue {
            return Ok(());
        }
        let refuse = |problem: &str| {
            let message = format!("the stream {} is a work queue, so {problem}", self.stream);
            Err(Error::new(ErrorKind::UnsuitableServer, message))
        };

        if self.only_type.is_some() {
            return refuse(
                "`only_type` would delete its messages of other types unhandled: select them by \
                 subject instead",
            );
        }
        if !matches!(self.from, ReadFrom::Beginning | ReadFrom::Sequence(0 | 1)) {
            return refuse("NATS lets it be read only with `ReadFrom::Beginning`");
        }
        Ok(())
    }
}

fn is_stream_name(name: &str) -> bool {
    let is_allowed = |char: char| char.is_ascii_graphic() && !".*>/\\".contains(char);
    !name.is_empty() && name.chars().all(is_allowed)
}
