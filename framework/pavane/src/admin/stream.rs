//! Creates, measures, reads and fills the event stream.

use std::time::SystemTime;

use pavane_protocol::Timestamp;
use serde::Serialize;

use super::{Operator, RawMessage};
use crate::bus::{Bus, Feed, Message, Start, Stream};
use crate::foreign::ReadFrom;
use crate::model::error::Error;

/// Which messages the event stream holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StreamExtent {
    /// The first sequence that it holds. If this is above 1, its oldest events have expired.
    pub first: u64,
    /// The time of its first message, or the present if it is empty. It holds nothing older.
    pub reaches_back_to: Timestamp,
    /// The last sequence.
    pub last: u64,
    /// How many messages it holds.
    pub messages: u64,
}

/// Reads the event stream in order. [`Operator::read`] makes one.
pub struct StreamReader(Box<dyn Feed>);

impl StreamReader {
    /// The next messages. At the stream's end it waits a second for more, and may return none.
    pub async fn next(&mut self) -> Result<Vec<RawMessage>, Error> {
        let messages = self.0.next(true).await?;
        Ok(messages.iter().map(RawMessage::from_stored).collect())
    }

    /// Whether it has read all that the stream held when it last looked.
    pub fn is_at_end(&self) -> bool {
        self.0.is_at_end()
    }
}

impl Operator {
    /// Which messages the event stream holds now.
    pub async fn extent(&self) -> Result<StreamExtent, Error> {
        let state = self.bus.state(&Stream::Events).await?;
        let reaches_back_to = if state.messages == 0 {
            state.now.unwrap_or_else(|| SystemTime::now().into())
        } else {
            state.first_time
        };
        Ok(StreamExtent {
            first: state.first,
            reaches_back_to,
            last: state.last,
            messages: state.messages,
        })
    }

    /// Creates the event stream if it is missing. It fails if the stream has unsuitable settings.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.bus.prepare(&Stream::Events).await
    }

    /// As [`Self::prepare`], for the journal of the service whose name this connection has.
    pub async fn prepare_journal(&self) -> Result<(), Error> {
        self.bus.prepare(&Stream::Journal).await
    }

    /// Reads the events whose names match one of the filters, such as `orders.*`. With no filter,
    /// it reads every event.
    pub async fn read(
        &self,
        from: ReadFrom,
        filters: &[impl AsRef<str>],
    ) -> Result<StreamReader, Error> {
        let subjects: Vec<String> = filters
            .iter()
            .map(|filter| Message::subject_of(&self.namespace, filter.as_ref()))
            .collect();
        let start = from.start(Start::New);
        let feed = self.bus.read(&Stream::Events, start, &subjects).await?;
        Ok(StreamReader(feed))
    }

    /// Publishes messages as they are, in order. NATS drops one whose [id](RawMessage::id) it has
    /// recently seen.
    ///
    /// If one of them is not [publishable](RawMessage::check_publishable), none is published.
    pub async fn import(&self, messages: &[RawMessage]) -> Result<(), Error> {
        let messages = messages
            .iter()
            .map(|message| message.to_publishable(&self.namespace))
            .collect::<Result<_, _>>()?;
        self.publish(messages).await
    }
}
