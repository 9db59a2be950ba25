//! A connection for tools: it reads the event stream, asks services how they are, and gives them orders.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use pavane_protocol::{Envelope, EventId, Json, Notice, Order, Payload, Timestamp, Topic, check_token};
use serde::{Deserialize, Serialize};

use crate::bus::jetstream::JetStream;
use crate::bus::{Bus, Feed, Message, Reply, Start, Stream};
use crate::{Config, Error, ReadFrom, Vitals, peers};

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
    /// The last sequence.
    pub last: u64,
    /// How many messages it holds.
    pub messages: u64,
}

/// A message of the event stream, whether or not it can be read as an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RawMessage {
    /// Its sequence.
    pub sequence: u64,
    /// When the broker stored it.
    pub time: Timestamp,
    /// Its subject, without `<namespace>.event.`.
    pub name: String,
    /// Its headers.
    pub headers: std::collections::BTreeMap<String, String>,
    /// Its body. In JSON this is the field `body` if it is text, and else `body_base64`.
    #[serde(flatten, with = "body")]
    pub body: Bytes,
}

mod body {
    use base64::prelude::*;
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    enum Body {
        #[serde(rename = "body")]
        Text(String),
        #[serde(rename = "body_base64")]
        Binary(String),
    }

    pub fn serialize<S: Serializer>(body: &Bytes, to: S) -> Result<S::Ok, S::Error> {
        str::from_utf8(body)
            .map_or_else(|_| Body::Binary(BASE64_STANDARD.encode(body)), |text| Body::Text(text.into()))
            .serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
        match Body::deserialize(from)
            .map_err(|_| serde::de::Error::custom("expected text in `body` or `body_base64`"))?
        {
            Body::Text(text) => Ok(text.into()),
            Body::Binary(text) => BASE64_STANDARD.decode(text).map(Bytes::from).map_err(serde::de::Error::custom),
        }
    }
}

impl RawMessage {
    /// The event in it.
    pub fn event(&self) -> Result<Envelope, Error> {
        self.message("pavane")?.event(self.time).map_err(Error::Invalid)
    }

    /// The same message, if it could be published.
    pub fn checked(self) -> Result<Self, Error> {
        self.message("pavane").map(|_| self)
    }

    fn message(&self, namespace: &str) -> Result<Message, Error> {
        let wrong = |what: &str| Error::Invalid(format!("{what:?} cannot be part of a message"));
        if self.name.split('.').any(|word| matches!(word, "" | "*" | ">") || word.contains(char::is_whitespace)) {
            return Err(wrong(&self.name));
        }
        // Other headers of NATS's own would be instructions to the server.
        let headers =
            self.headers.iter().filter(|(name, _)| *name == "Nats-Msg-Id" || !name.to_lowercase().starts_with("nats-"));
        let headers = headers.map(|(name, value)| {
            Ok((name.parse().map_err(|_| wrong(name))?, value.parse().map_err(|_| wrong(value))?))
        });
        let (subject, headers) =
            (Message::subject_of(namespace, &self.name).into(), headers.collect::<Result<_, Error>>()?);
        Ok(Message { subject, headers, body: self.body.clone() })
    }
}

/// Reads the event stream in order.
pub struct StreamReader(Box<dyn Feed>);

impl StreamReader {
    /// The next messages. At the stream's end it waits a second for more, and may come back with none.
    pub async fn next(&mut self) -> Result<Vec<RawMessage>, Error> {
        let batch = self.0.next(true).await?.into_iter().map(|stored| RawMessage {
            sequence: stored.sequence,
            time: stored.time,
            name: stored.message().subject.splitn(3, '.').nth(2).unwrap_or_default().into(),
            headers: stored.message().pairs().map(|(name, value)| (name.into(), value.into())).collect(),
            body: stored.message().body.clone(),
        });
        Ok(batch.collect())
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
        Ok(StreamExtent { first: state.first, last: state.last, messages: state.messages })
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
    pub async fn read(&self, from: ReadFrom, filters: &[impl AsRef<str>]) -> Result<StreamReader, Error> {
        let filters = Vec::from_iter(filters.iter().map(|name| Message::subject_of(&self.namespace, name.as_ref())));
        self.bus.read(&Stream::Events, from.start(Start::New), &filters).await.map(StreamReader)
    }

    /// Publishes messages as they are, in order.
    pub async fn import(&self, messages: &[RawMessage]) -> Result<(), Error> {
        self.publish(messages.iter().map(|message| message.message(&self.namespace)).collect::<Result<_, _>>()?).await
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<(), Error> {
        self.bus.publish(messages).await.map(drop).map_err(|error| Error::Broker(error.to_string()))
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
    /// An answer says what was done, or why nothing was. With none, the order still stands, and is carried out when its
    /// service next runs.
    pub async fn order(
        &self,
        orders: &[(String, Order)],
        patience: Duration,
    ) -> Result<Vec<Option<Result<String, String>>>, Error> {
        let mut events = Vec::new();
        for (service, order) in orders {
            check_token(service)?;
            let body = Json::of(order).map_err(|error| Error::Invalid(error.to_string()))?;
            let payload = Payload::new(Topic::Order(service).name(&self.name), body);
            events.push(Envelope::new(
                EventId(uuid::Uuid::now_v7()),
                self.name.as_str().into(),
                SystemTime::now().into(),
                payload,
            ));
        }
        let mut reader = self.read(ReadFrom::Now, &[Topic::Notice("answered").filter()]).await?;
        self.publish(events.iter().map(|event| Message::of(&self.namespace, event)).collect()).await?;
        let places = std::collections::BTreeMap::from_iter(events.iter().map(|event| event.id).zip(0..));
        let mut answers = vec![None; events.len()];
        let gather = async {
            while answers.contains(&None) {
                for message in reader.next().await? {
                    if let Ok(Notice::Answered { order, result, .. }) = Json(message.body).parse()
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
