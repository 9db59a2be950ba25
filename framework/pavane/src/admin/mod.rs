//! A connection for tools: it reads the event stream, asks services how they are, and gives them orders.

mod ask;
mod export;

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use pavane_protocol::{
    Envelope, EventId, Json, Notice, OperatorCommand, Payload, Timestamp, Topic, check_token,
};
use serde::Serialize;

pub use self::export::RawMessage;
use crate::ErrorKind;
use crate::bus::jetstream::JetStream;
use crate::bus::{Bus, Feed, Message, Reply, Start, Stream};
use crate::{Config, Error, ReadFrom, Vitals, tasks::peers};

/// A tool's connection to one namespace. It has no store, and decides nothing.
pub struct Operator {
    bus: JetStream,
    namespace: String,
    name: String,
}

/// The extent of the event stream.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StreamExtent {
    /// The first sequence that it holds. Above 1, its oldest events have expired.
    pub first: u64,
    /// The stream holds no event from before this: the time of its first one, or the present if it is empty.
    pub reaches_back_to: Timestamp,
    /// The last sequence.
    pub last: u64,
    /// How many messages it holds.
    pub messages: u64,
}

/// Reads the event stream in order.
pub struct StreamReader(Box<dyn Feed>);

impl StreamReader {
    /// The next messages. At the stream's end it waits a second for more, and may come back with none.
    pub async fn next(&mut self) -> Result<Vec<RawMessage>, Error> {
        Ok(self
            .0
            .next(true)
            .await?
            .iter()
            .map(RawMessage::of)
            .collect())
    }

    /// Whether it has read all that the stream held when it last looked.
    pub fn is_at_end(&self) -> bool {
        self.0.is_at_end()
    }
}

impl Operator {
    /// Connects under a name, which is the source of its orders.
    pub async fn connect(name: &str, config: &Config) -> Result<Self, Error> {
        check_token(name)?;
        config.check()?;
        Ok(Self {
            bus: JetStream::connect(config, name).await?,
            namespace: config.namespace.clone(),
            name: name.into(),
        })
    }

    /// The extent of the event stream.
    pub async fn extent(&self) -> Result<StreamExtent, Error> {
        let state = self.bus.state(&Stream::Events).await?;
        let now = state.now.unwrap_or_else(|| SystemTime::now().into());
        let reaches_back_to = if state.messages == 0 {
            now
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

    /// Creates the event stream if it is missing, and checks that it suits.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.bus.prepare(&Stream::Events).await
    }

    /// Does the same for the journal of the service whose name this connection has.
    pub async fn prepare_journal(&self) -> Result<(), Error> {
        self.bus.prepare(&Stream::Journal).await
    }

    /// Reads the events whose names match the filters, or with none every event.
    pub async fn read(
        &self,
        from: ReadFrom,
        filters: &[impl AsRef<str>],
    ) -> Result<StreamReader, Error> {
        let filters = Vec::from_iter(
            filters
                .iter()
                .map(|name| Message::subject_of(&self.namespace, name.as_ref())),
        );
        self.bus
            .read(&Stream::Events, from.start(Start::New), &filters)
            .await
            .map(StreamReader)
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<(), Error> {
        self.bus
            .publish(messages)
            .await
            .map(drop)
            .map_err(|error| Error::new(ErrorKind::BrokerUnavailable, error.to_string()))
    }

    /// Asks a service how it is. `None` means that no replica answers.
    pub async fn vitals(&self, service: &str) -> Result<Option<Vitals>, Error> {
        check_token(service)?;
        match self.bus.ask_service(service, Bytes::new()).await? {
            Reply::Answer(answer) => peers::read_vitals(&answer).map(Some),
            Reply::Nobody | Reply::Silence => Ok(None),
        }
    }

    /// Publishes orders, each to its service, and waits up to `patience` for the answers.
    ///
    /// An answer says what was done, or why nothing was. With none, the order still stands, and its service carries it
    /// out or refuses it when it next runs.
    pub async fn order(
        &self,
        orders: &[(String, OperatorCommand)],
        patience: Duration,
    ) -> Result<Vec<Option<Result<String, String>>>, Error> {
        let mut events = Vec::new();
        for (service, order) in orders {
            check_token(service)?;
            let body = Json::of(order).map_err(|error| Error::Invalid(error.to_string()))?;
            let payload = Payload::new(Topic::OperatorCommand(service).name(&self.name), body);
            events.push(Envelope::new(
                EventId(uuid::Uuid::now_v7()),
                self.name.as_str().into(),
                SystemTime::now().into(),
                payload,
            ));
        }
        let mut reader = self
            .read(ReadFrom::Now, &[Topic::Notice("answered").filter()])
            .await?;
        self.publish(
            events
                .iter()
                .map(|event| Message::of(&self.namespace, event))
                .collect(),
        )
        .await?;
        let places =
            std::collections::BTreeMap::from_iter(events.iter().map(|event| event.id).zip(0..));
        let mut answers = vec![None; events.len()];
        let gather = async {
            while answers.contains(&None) {
                for message in reader.next().await? {
                    if let Ok(Notice::CommandAnswered {
                        command: order,
                        result,
                        ..
                    }) = Json(message.body).parse()
                        && let Some(&at) = places.get(&order)
                    {
                        answers[at] = Some(result);
                    }
                }
            }
            Ok::<_, Error>(())
        };
        // The orders are published whatever becomes of the wait.
        let _ = tokio::time::timeout(patience, gather).await;
        Ok(answers)
    }
}
