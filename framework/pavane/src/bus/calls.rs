//! Calls JetStream's API, and creates streams and consumers within the limits of the account.

use std::time::Duration;

use async_nats::HeaderMap;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::{self, ErrorCode};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::BusResult;
use super::api::{ConsumerInfo, StreamInfo};
use super::error::api_error;
use super::link::Link;
use crate::Error;
use crate::ErrorKind;

/// A cluster that is just forming does not know all of its nodes yet, and looks like one that has too few.
const FORMING: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub(super) struct Api {
    pub link: Link,
    /// What every call's subject starts with.
    pub prefix: String,
}

impl Api {
    /// The answer to a call, or `None` if no JetStream listens.
    pub async fn ask(&self, call: &str, body: &Value) -> BusResult<Option<async_nats::Message>> {
        let subject = format!("{}.{call}", self.prefix).into();
        let answer = self
            .link
            .request(subject, HeaderMap::new(), body.to_string().into())
            .await;
        answer.map_err(|refusal| refusal.into_error(call))
    }

    /// Leaves it to the caller what a refusal means.
    pub async fn try_call<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &Value,
    ) -> BusResult<Result<T, jetstream::Error>> {
        let Some(answer) = self.ask(call, body).await? else {
            return Err(Error::new(
                ErrorKind::BrokerUnavailable,
                format!("{call}: JetStream is not running, or has no leader"),
            ));
        };
        match serde_json::from_slice(&answer.payload) {
            Ok(Response::Ok(answer)) => Ok(Ok(answer)),
            Ok(Response::Err { error }) => Ok(Err(error)),
            Err(error) => Err(Error::new(
                ErrorKind::BrokerUnavailable,
                format!("{call}: the answer cannot be read: {error}"),
            )),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, call: &str, body: &Value) -> BusResult<T> {
        self.try_call(call, body)
            .await?
            .map_err(|error| api_error(call, &error))
    }

    /// `None` if the call is refused with the code `absent`.
    pub async fn look_up<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &Value,
        absent: ErrorCode,
    ) -> BusResult<Option<T>> {
        match self.try_call(call, body).await? {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.error_code() == absent => Ok(None),
            Err(error) => Err(api_error(call, &error)),
        }
    }

    /// Unless `replicas` is given, the stream has three, or one where the server or the account allows no more.
    pub async fn create_stream(
        &self,
        name: &str,
        mut config: Value,
        replicas: Option<usize>,
    ) -> BusResult<StreamInfo> {
        let call = format!("STREAM.CREATE.{name}");
        let began = Instant::now();
        config["num_replicas"] = replicas.unwrap_or(3).into();
        loop {
            let error = match self.try_call(&call, &config).await? {
                Ok(info) => return Ok(info),
                Err(error) => error,
            };
            match error.error_code() {
                ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::NO_LIMITS
                    if replicas.is_none() && config["num_replicas"] != 1 =>
                {
                    config["num_replicas"] = 1.into();
                }
                ErrorCode::CLUSTER_NO_PEERS if began.elapsed() < FORMING => {
                    sleep(FORMING / 16).await
                }
                _ => return Err(api_error(&call, &error)),
            }
        }
    }

    /// Creates or updates a consumer. A setting that the server, the account or the stream rules out is left to them.
    pub async fn create_consumer(
        &self,
        stream: &str,
        name: &str,
        mut config: Value,
    ) -> BusResult<ConsumerInfo> {
        let call = format!("CONSUMER.CREATE.{stream}.{name}");
        loop {
            let error = match self
                .try_call(&call, &json!({ "stream_name": stream, "config": config }))
                .await?
            {
                Ok(info) => return Ok(info),
                Err(error) => error,
            };
            let refused = config.clone();
            match error.error_code() {
                ErrorCode::CONSUMER_MAX_PENDING_ACK_EXCESS => config["max_ack_pending"] = 0.into(),
                ErrorCode::CONSUMER_INACTIVE_THRESHOLD_EXCESS => {
                    config["inactive_threshold"] = 0.into()
                }
                // A work queue holds only what nobody has acknowledged, and its consumer must start with all of that.
                ErrorCode::CONSUMER_WQ_CONSUMER_NOT_DELIVER_ALL => {
                    config["deliver_policy"] = "all".into()
                }
                // Only a durable consumer takes its replicas from its stream. A reader still goes once it is inactive.
                ErrorCode::NO_LIMITS | ErrorCode::CONSUMER_REPLICAS_SHOULD_MATCH_STREAM => {
                    config["num_replicas"] = 0.into();
                    config["durable_name"] = name.into();
                }
                _ => {}
            }
            if config == refused {
                return Err(api_error(&call, &error));
            }
        }
    }

    /// `consumer` is `<stream>.<name>`.
    pub async fn delete_consumer(&self, consumer: &str) -> BusResult<()> {
        self.call::<IgnoredAny>(&format!("CONSUMER.DELETE.{consumer}"), &json!({}))
            .await
            .map(drop)
    }
}

/// Deletes a reader's consumer when it is dropped. If that fails, the server does so once the consumer is inactive.
pub(super) struct Temporary {
    pub api: Api,
    /// `<stream>.<name>`.
    pub consumer: String,
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let api = self.api.clone();
            let consumer = std::mem::take(&mut self.consumer);
            runtime.spawn(async move { api.delete_consumer(&consumer).await });
        }
    }
}
