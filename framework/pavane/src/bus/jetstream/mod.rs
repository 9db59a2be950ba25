//! The bus on a real server.
//!
//! It uses async-nats's connection, and its types for JetStream's requests. It makes the calls
//! itself, because the client's own would not notice a denied subject (`link.rs`), would buffer
//! messages unseen (`pull.rs`), and would publish more slowly (`publish.rs`). It reads only the
//! fields that it needs from what the server says about a stream or a consumer, because the
//! client's types refuse some settings that the server accepts.

mod api;
mod api_error;
mod connect;
mod consumers;
mod credentials;
mod fetch;
mod link;
mod publish;
mod pull;
mod stream_info;
mod streams;
#[cfg(test)]
mod tests;

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_nats::{HeaderMap, Subject, Subscriber, header};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use pavane_protocol::Name;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::timeout;

use self::api::{Api, NO_ARGUMENTS};
pub use self::connect::install_tls_provider;
use self::link::Link;
use self::stream_info::StreamInfo;
use super::error::unavailable;
use super::reader::Reader;
use super::{
    Ack, Bus, BusResult, ConsumerState, Feed, Message, PeerMessage, PeerReply, SendError, Start,
    StoredMessage, Stream, StreamState, Subscription,
};
use crate::config::Config;
use crate::model::error::{Error, ErrorKind};

/// How long a service may take to answer a question.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(2);
/// This keeps a list of deleted sequences under a megabyte.
const MAX_HOLES_LISTED: u64 = 80_000;

#[derive(Clone)]
pub(crate) struct JetStream {
    link: Link,
    api: Api,
    config: Arc<Config>,
    service: Name,
    /// The lowest limit on a message's size among the streams that have been prepared.
    max_message_size: Arc<AtomicUsize>,
}

impl JetStream {
    pub async fn connect(config: &Config, service: &str) -> Result<Self, Error> {
        let link = connect::connect(&config.nats, service).await?;
        let bus = Self {
            api: Api::new(link.clone(), config.nats.domain.as_deref()),
            link,
            config: Arc::new(config.clone()),
            service: service.into(),
            max_message_size: Arc::new(AtomicUsize::new(usize::MAX)),
        };
        bus.check_for_jetstream().await?;
        Ok(bus)
    }

    /// Asks the replicas of any service, and returns the first answer.
    pub async fn ask_service(&self, service: &str, question: Bytes) -> BusResult<PeerReply> {
        let subject = self.subject("ping", service);
        let asking = self.link.request(subject, HeaderMap::new(), question);
        match timeout(QUESTION_TIMEOUT, asking).await {
            Ok(Ok(Some(answer))) => Ok(PeerReply::Answer(answer.payload)),
            Ok(Ok(None)) => Ok(PeerReply::Nobody),
            Ok(Err(error)) => Err(error.into_error(&format!("`{service}` cannot be asked"))),
            Err(_) if self.is_connected() => Ok(PeerReply::Silence),
            Err(_) => Err(unavailable("not connected")),
        }
    }

    /// A member of a cluster, or a leaf node, need not run JetStream itself if it can reach a
    /// server that does.
    async fn check_for_jetstream(&self) -> BusResult<()> {
        let server = self.link.client.server_info();
        if server.jetstream || self.config.nats.domain.is_some() {
            return Ok(());
        }

        let call = self.stream_call("INFO", &Stream::Events);
        if self.api.request(&call, &NO_ARGUMENTS).await?.is_some() {
            return Ok(());
        }

        let servers = self.config.nats.servers();
        match server.cluster {
            None => Err(Error::new(
                ErrorKind::UnsuitableServer,
                format!("NATS at {servers} has no JetStream: start it with `-js`"),
            )),
            Some(_) => Err(unavailable(format!(
                "{servers} has no JetStream, and reaches none yet. Behind a leaf node, set \
                 NATS_DOMAIN to the hub's domain"
            ))),
        }
    }

    fn stream_name(&self, stream: &Stream) -> String {
        match stream {
            Stream::Events => format!("{}-events", self.config.namespace),
            Stream::Journal => format!("{}-journal-{}", self.config.namespace, self.service),
            Stream::Foreign(name) => name.to_string(),
        }
    }

    /// The name of a call on a stream in JetStream's API.
    fn stream_call(&self, action: &str, stream: &Stream) -> String {
        format!("STREAM.{action}.{}", self.stream_name(stream))
    }

    /// One of a service's own subjects: `journal`, `replicas` for notes, or `ping` for questions.
    fn subject(&self, purpose: &str, service: &str) -> Subject {
        format!("{}.{purpose}.{service}", self.config.namespace).into()
    }

    async fn listen_on(&self, purpose: &str) -> BusResult<Subscriber> {
        let subject = self.subject(purpose, &self.service);
        let subscribed = self.link.subscribe(subject).await;
        subscribed.map_err(SendError::into_outage)
    }
}

#[async_trait]
impl Bus for JetStream {
    fn max_payload(&self) -> usize {
        let streams_limit = self.max_message_size.load(Ordering::Relaxed);
        self.link.client.max_payload().min(streams_limit)
    }

    fn is_connected(&self) -> bool {
        self.link.is_connected()
    }

    async fn prepare(&self, stream: &Stream) -> BusResult<()> {
        self.prepare_stream(stream).await
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError> {
        self.link.check_connected()?;
        publish::publish(&self.link, messages).await
    }

    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64> {
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_EXPECTED_LAST_SEQUENCE, after.to_string());
        let message = Message {
            subject: self.subject("journal", &self.service),
            headers,
            body,
        };

        let error = match self.publish(vec![message]).await {
            Ok(sequence) => return Ok(sequence),
            Err(SendError::Full(cause)) => SendError::Full(cause.advise(
                "Or purge the journal while the store is sound, and it begins again with a new \
                 snapshot",
            )),
            Err(error) => error,
        };
        Err(error.into_error("the journal was not written"))
    }

    async fn trim(&self, before: u64) -> BusResult<()> {
        let call = self.stream_call("PURGE", &Stream::Journal);
        let _: IgnoredAny = self.api.call(&call, &json!({ "seq": before })).await?;
        Ok(())
    }

    async fn state(&self, stream: &Stream) -> BusResult<StreamState> {
        let server = self.link.client.server_info();
        let call = self.stream_call("INFO", stream);
        let info: StreamInfo = self.api.call(&call, &NO_ARGUMENTS).await?;

        if !info.is_from_leader() {
            let name = self.stream_name(stream);
            return Err(unavailable(format!("the stream {name} has no leader")));
        }
        // The epoch may be made from the server's id, so that must be the server that answered.
        if self.link.client.server_info().server_id != server.server_id {
            return Err(unavailable("the connection moved during a request"));
        }
        Ok(info.state(&server, self.config.nats.domain.as_deref()))
    }

    async fn first_hole(&self, state: &StreamState) -> BusResult<u64> {
        if state.holes() > MAX_HOLES_LISTED {
            return Ok(1);
        }
        let call = self.stream_call("INFO", &Stream::Events);
        let request = json!({ "deleted_details": true });
        let info: StreamInfo = self.api.call(&call, &request).await?;
        Ok(info.first_hole(state.holes()).unwrap_or(1))
    }

    async fn get(&self, stream: &Stream, sequence: u64) -> BusResult<Option<StoredMessage>> {
        self.fetch(stream, json!({ "seq": sequence })).await
    }

    async fn find(
        &self,
        stream: &Stream,
        start: Start,
        filter: &str,
    ) -> BusResult<Option<StoredMessage>> {
        let request = match start {
            Start::Sequence(sequence) => json!({ "seq": sequence, "next_by_subj": filter }),
            Start::Time(time) => json!({ "start_time": time, "next_by_subj": filter }),
            Start::New => return Ok(None),
        };
        self.fetch(stream, request).await
    }

    async fn read(
        &self,
        stream: &Stream,
        start: Start,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        Reader::open(self.clone(), stream, start, filters).await
    }

    async fn read_any_copy(
        &self,
        stream: &Stream,
        after: u64,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>> {
        Ok(Box::new(self.open_temporary(stream, after, filters).await?))
    }

    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState> {
        self.prepare_durable(subscription).await
    }

    async fn unsubscribe(&self, subscription: &Subscription) -> BusResult<()> {
        consumers::delete(&self.api, &self.consumer_of(subscription)).await
    }

    async fn pull(&self, subscription: &Subscription) -> BusResult<Box<dyn Feed>> {
        Ok(Box::new(self.open_durable(subscription).await?))
    }

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack) {
        let body = match ack {
            Ack::Done => Bytes::new(),
            Ack::Working => Bytes::from_static(b"+WPI"),
        };
        for receipt in receipts {
            // A lost ack only costs a redelivery. But an ack that waited out a restart of the
            // server could name another message, so none is tried again.
            if self.link.send(receipt, body.clone()).await.is_err() {
                return;
            }
        }
    }

    async fn broadcast(&self, note: Bytes) {
        let subject = self.subject("replicas", &self.service);
        let _ = self.link.send(subject, note).await;
    }

    async fn ask(&self, question: Bytes) -> BusResult<PeerReply> {
        self.ask_service(&self.service, question).await
    }

    async fn listen(&self) -> BusResult<BoxStream<'static, PeerMessage>> {
        let notes = self.listen_on("replicas").await?;
        let questions = self.listen_on("ping").await?;
        // Anyone may ask, so what comes as a question is never taken for a replica's note.
        let questions = questions.filter(|question| ready(question.reply.is_some()));

        let messages = futures_util::stream::select(notes, questions);
        Ok(messages.map(peer_message).boxed())
    }

    async fn answer(&self, to: Subject, answer: Bytes) {
        let _ = self.link.send(to, answer).await;
    }

    async fn flush(&self) {
        let _ = self.link.in_time(self.link.client.flush()).await;
    }
}

fn peer_message(message: async_nats::Message) -> PeerMessage {
    match message.reply {
        Some(reply_to) => PeerMessage::Question {
            body: message.payload,
            reply_to,
        },
        None => PeerMessage::Note(message.payload),
    }
}
