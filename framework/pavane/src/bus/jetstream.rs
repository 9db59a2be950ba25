//! The bus on a real server.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, Subject, header};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use pavane_protocol::Name;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::api::{ConsumerInfo, Found, StreamInfo};
use super::calls::{Api, Temporary};
use super::crawl::{IN_FLIGHT, crawl};
use super::link::Link;
use super::publish::publish;
use super::pull::{Pull, failed};
use super::reader::Reader;
use super::{
    Ack, Bus, BusResult, ConsumerState, Feed, Message, PeerReply, SendError, Start, StoredMessage,
    Stream, StreamState, Subscription, connect, streams,
};
use crate::ErrorKind;
use crate::{Config, Error};

/// How long a service may take to answer a question.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// Keeps a list of deleted sequences under a megabyte.
const MOST_HOLES_LISTED: u64 = 80_000;

#[derive(Clone)]
pub(crate) struct JetStream {
    link: Link,
    api: Api,
    config: Arc<Config>,
    service: Name,
    max_message: Arc<AtomicUsize>,
}

impl JetStream {
    pub async fn connect(config: &Config, service: &str) -> Result<Self, Error> {
        let link = connect::connect(&config.nats, service).await?;
        let prefix = config
            .nats
            .domain
            .as_ref()
            .map_or("$JS.API".into(), |domain| format!("$JS.{domain}.API"));
        let bus = Self {
            api: Api {
                link: link.clone(),
                prefix,
            },
            link,
            config: Arc::new(config.clone()),
            service: service.into(),
            max_message: Arc::new(usize::MAX.into()),
        };
        bus.check_for_jetstream().await?;
        Ok(bus)
    }

    /// A cluster's member or a leaf node need not run JetStream itself, if it can reach a server that does.
    async fn check_for_jetstream(&self) -> BusResult<()> {
        let server = self.link.client.server_info();
        if server.jetstream || self.config.nats.domain.is_some() {
            return Ok(());
        }
        let call = format!("STREAM.INFO.{}", self.name(&Stream::Events));
        let place = self.config.nats.servers();
        let answer = self.api.ask(&call, &json!({})).await?;
        match (answer, server.cluster) {
            (Some(_), _) => Ok(()),
            (None, None) => Err(Error::new(
                ErrorKind::UnsuitableServer,
                format!("NATS at {place} has no JetStream: start it with `-js`"),
            )),
            (None, Some(_)) => Err(failed(format_args!(
                "{place} has no JetStream, and reaches none yet. Behind a leaf node, set NATS_DOMAIN to the hub's domain"
            ))),
        }
    }

    /// A single server would count three replicas against the account's storage before it says that it is no cluster.
    fn replicas(&self) -> Option<usize> {
        let server = self.link.client.server_info();
        let is_single =
            server.jetstream && server.cluster.is_none() && self.config.nats.domain.is_none();
        self.config.stream_replicas.or(is_single.then_some(1))
    }

    fn name(&self, stream: &Stream) -> String {
        match stream {
            Stream::Events => format!("{}-events", self.config.namespace),
            Stream::Journal => format!("{}-journal-{}", self.config.namespace, self.service),
            Stream::Foreign(name) => name.to_string(),
        }
    }

    fn subject(&self, word: &str, service: &str) -> String {
        format!("{}.{word}.{service}", self.config.namespace)
    }

    /// Only the stream's leader answers this call, unlike a direct get.
    async fn message(&self, stream: &Stream, request: Value) -> BusResult<Option<StoredMessage>> {
        let call = format!("STREAM.MSG.GET.{}", self.name(stream));
        let found: Option<Found> = self
            .api
            .look_up(&call, &request, ErrorCode::NO_MESSAGE_FOUND)
            .await?;
        found.map(Found::into_stored).transpose()
    }

    /// If a consumer is held up by a message that the client cannot parse, fetches it and those lost behind it.
    /// `consumer` is `<stream>.<name>`.
    async fn stuck_messages(
        &self,
        stream: &Stream,
        consumer: &str,
    ) -> BusResult<Vec<StoredMessage>> {
        let state = self
            .api
            .call::<ConsumerInfo>(&format!("CONSUMER.INFO.{consumer}"), &json!({}))
            .await?
            .into_state();
        if state.acknowledged >= state.delivered || state.backlog == 0 {
            return Ok(Vec::new());
        }
        let filters = Vec::from_iter(state.filters);
        // A user who may only consume from another team's stream cannot fetch from it, and can still pull.
        let oldest = crawl(self, stream, state.acknowledged, &filters, 1)
            .await
            .unwrap_or_default();
        if !oldest.iter().any(|stored| stored.is_odd) {
            return Ok(Vec::new());
        }
        let mut stuck = Vec::new();
        for stored in crawl(self, stream, state.acknowledged, &filters, IN_FLIGHT).await? {
            if stored.sequence <= state.delivered {
                // Of a receipt's numbers, the server needs only the stream's sequence.
                let receipt = format!("$JS.ACK.{consumer}.1.{}.1.0.0", stored.sequence);
                stuck.push(stored.delivered(1, Some(receipt.into())));
            }
        }
        Ok(stuck)
    }

    pub async fn ask_service(&self, service: &str, question: Bytes) -> BusResult<PeerReply> {
        let asking = self.link.request(
            self.subject("ping", service).into(),
            HeaderMap::new(),
            question,
        );
        match timeout(ANSWER_TIME, asking).await {
            Ok(Ok(Some(answer))) => Ok(PeerReply::Answer(answer.payload)),
            Ok(Ok(None)) => Ok(PeerReply::Nobody),
            Ok(Err(refusal)) => Err(refusal.into_error(&format!("`{service}` cannot be asked"))),
            Err(_) if self.is_connected() => Ok(PeerReply::Silence),
            Err(_) => Err(failed("not connected")),
        }
    }
}

#[async_trait]
impl Bus for JetStream {
    fn max_payload(&self) -> usize {
        self.link
            .client
            .max_payload()
            .min(self.max_message.load(Ordering::Relaxed))
    }

    fn is_connected(&self) -> bool {
        self.link.is_connected()
    }

    async fn prepare(&self, stream: &Stream) -> BusResult<()> {
        let name = self.name(stream);
        let (config, at_least) = match stream {
            Stream::Events => (
                streams::events(&self.config, &name),
                Some(self.config.outbox_retention),
            ),
            _ => (
                streams::stream(&self.config, &name, &self.subject("journal", &self.service)),
                None,
            ),
        };
        let call = format!("STREAM.INFO.{name}");
        let info: StreamInfo = match self
            .api
            .look_up(&call, &json!({}), ErrorCode::STREAM_NOT_FOUND)
            .await?
        {
            Some(info) => info,
            None if self.config.create_streams => {
                self.api
                    .create_stream(&name, config.clone(), self.replicas())
                    .await?
            }
            None => {
                return Err(Error::new(
                    ErrorKind::UnsuitableServer,
                    format!("the stream {name} does not exist, and PAVANE_CREATE_STREAMS is off"),
                ));
            }
        };
        if let Ok(limit @ 1..) = usize::try_from(info.config.max_msg_size) {
            self.max_message.fetch_min(limit, Ordering::Relaxed);
        }
        match info
            .config
            .problem(config["subjects"][0].as_str().unwrap_or_default(), at_least)
        {
            Some(problem) => Err(Error::new(
                ErrorKind::UnsuitableServer,
                format!("the stream {name} {problem}"),
            )),
            None => Ok(()),
        }
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError> {
        if !self.is_connected() {
            return Err(SendError::Other("not connected".into()));
        }
        publish(&self.link, messages).await
    }

    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64> {
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_EXPECTED_LAST_SEQUENCE, after.to_string());
        let message = Message {
            subject: self.subject("journal", &self.service).into(),
            headers,
            body,
        };
        self.publish(vec![message]).await.map_err(|refusal| match refusal {
            SendError::Full(_) => Error::new(ErrorKind::UnsuitableServer, format!(
                "the journal was not written: {refusal}. Or purge the journal while the store is sound, and it begins \
                 again with a new snapshot"
            )),
            refusal => refusal.into_error("the journal was not written"),
        })
    }

    async fn trim(&self, before: u64) -> BusResult<()> {
        let call = format!("STREAM.PURGE.{}", self.name(&Stream::Journal));
        self.api
            .call::<IgnoredAny>(&call, &json!({ "seq": before }))
            .await
            .map(drop)
    }

    async fn state(&self, stream: &Stream) -> BusResult<StreamState> {
        let server = self.link.client.server_info();
        let name = self.name(stream);
        let info: StreamInfo = self
            .api
            .call(&format!("STREAM.INFO.{name}"), &json!({}))
            .await?;
        if !info.is_from_leader() {
            return Err(failed(format_args!("the stream {name} has no leader")));
        }
        if self.link.client.server_info().server_id != server.server_id {
            return Err(failed("the connection moved during a request"));
        }
        Ok(info.into_state(&server, self.config.nats.domain.is_some()))
    }

    async fn first_hole(&self, state: &StreamState) -> BusResult<u64> {
        if state.holes() > MOST_HOLES_LISTED {
            return Ok(1);
        }
        let call = format!("STREAM.INFO.{}", self.name(&Stream::Events));
        let info: StreamInfo = self
            .api
            .call(&call, &json!({ "deleted_details": true }))
            .await?;
        Ok(info.first_hole(state.holes()).unwrap_or(1))
    }

    async fn get(&self, stream: &Stream, sequence: u64) -> BusResult<Option<StoredMessage>> {
        self.message(stream, json!({ "seq": sequence })).await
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
        self.message(stream, request).await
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
        let stream = self.name(stream);
        let name = format!("{}-{}", self.service, uuid::Uuid::now_v7().simple());
        let config = streams::consumer(
            Start::Sequence(after.saturating_add(1)),
            filters,
            streams::reader(&name),
        );
        let consumer = format!("{stream}.{name}");
        // The server may create the consumer even if its answer never comes.
        let temporary = Temporary {
            api: self.api.clone(),
            consumer: consumer.clone(),
        };
        let info = self.api.create_consumer(&stream, &name, config).await?;
        let mut pull = Pull::open(&self.api, &consumer, Some(info.num_pending)).await?;
        pull.temporary = Some(temporary);
        Ok(Box::new(pull))
    }

    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState> {
        let Subscription {
            stream,
            name,
            start,
            ..
        } = subscription;
        let stream = self.name(stream);
        let call = format!("CONSUMER.INFO.{stream}.{name}");
        let info = match self
            .api
            .look_up::<ConsumerInfo>(&call, &json!({}), ErrorCode::CONSUMER_NOT_FOUND)
            .await?
        {
            None => {
                let filters = subscription.filters_over(&Default::default());
                self.api
                    .create_consumer(
                        &stream,
                        name,
                        streams::consumer(*start, filters, streams::durable(name)),
                    )
                    .await?
            }
            Some(mut info) => {
                let existing = info.filters();
                let wanted = subscription.filters_over(&existing);
                if wanted == existing {
                    info
                } else {
                    info.config["filter_subjects"] = json!(wanted);
                    self.api.create_consumer(&stream, name, info.config).await?
                }
            }
        };
        Ok(info.into_state())
    }

    async fn unsubscribe(&self, Subscription { stream, name, .. }: &Subscription) -> BusResult<()> {
        self.api
            .delete_consumer(&format!("{}.{name}", self.name(stream)))
            .await
    }

    async fn pull(
        &self,
        Subscription { stream, name, .. }: &Subscription,
    ) -> BusResult<Box<dyn Feed>> {
        let consumer = format!("{}.{name}", self.name(stream));
        let stuck = self.stuck_messages(stream, &consumer).await?;
        let mut pull = Pull::open(&self.api, &consumer, None).await?;
        pull.first_batch = stuck;
        Ok(Box::new(pull))
    }

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack) {
        let body = Bytes::from_static(if ack == Ack::Done { b"" } else { b"+WPI" });
        // A lost ack only costs a redelivery. One that waited out a restart could name another message.
        for receipt in receipts {
            if self.link.send(receipt, body.clone()).await.is_err() {
                return;
            }
        }
    }

    async fn broadcast(&self, note: Bytes) {
        let _ = self
            .link
            .send(self.subject("replicas", &self.service).into(), note)
            .await;
    }

    async fn ask(&self, question: Bytes) -> BusResult<PeerReply> {
        self.ask_service(&self.service, question).await
    }

    async fn listen(&self) -> BusResult<BoxStream<'static, super::PeerMessage>> {
        let notes = self
            .link
            .subscribe(self.subject("replicas", &self.service))
            .await
            .map_err(failed)?;
        let questions = self
            .link
            .subscribe(self.subject("ping", &self.service))
            .await
            .map_err(failed)?;
        // Anyone may ask, so what comes as a question is never taken for a replica's note.
        let questions = questions.filter(|question| std::future::ready(question.reply.is_some()));
        Ok(futures_util::stream::select(notes, questions)
            .map(|message| match message.reply {
                Some(reply_to) => super::PeerMessage::Question {
                    body: message.payload,
                    reply_to,
                },
                None => super::PeerMessage::Note(message.payload),
            })
            .boxed())
    }

    async fn answer(&self, to: Subject, answer: Bytes) {
        let _ = self.link.send(to, answer).await;
    }

    async fn flush(&self) {
        let _ = self.link.in_time(self.link.client.flush()).await;
    }
}
