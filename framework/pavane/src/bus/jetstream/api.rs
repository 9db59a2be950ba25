//! Calls JetStream's API, which answers requests on subjects under `$JS.API`.

use async_nats::jetstream::response::Response;
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{HeaderMap, Subject};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::api_error::call_refused;
use super::link::Link;
use crate::bus::BusResult;
use crate::bus::error::unavailable;
use crate::model::cause::Cause;

/// The body of a call that takes no arguments.
pub(super) const NO_ARGUMENTS: NoArguments = NoArguments {};

#[derive(Serialize)]
pub(super) struct NoArguments {}

/// In its methods, `call` is the part of the subject that names the call, such as
/// `STREAM.INFO.orders`.
#[derive(Clone)]
pub(super) struct Api {
    pub link: Link,
    /// What the subject of every call starts with.
    prefix: String,
}

impl Api {
    pub fn new(link: Link, domain: Option<&str>) -> Self {
        let prefix = match domain {
            Some(domain) => format!("$JS.{domain}.API"),
            None => "$JS.API".to_owned(),
        };
        Self { link, prefix }
    }

    pub fn subject(&self, call: &str) -> Subject {
        format!("{}.{call}", self.prefix).into()
    }

    /// The raw answer to a call, or `None` if no JetStream listens.
    pub async fn request(
        &self,
        call: &str,
        body: &impl Serialize,
    ) -> BusResult<Option<async_nats::Message>> {
        let body = serde_json::to_vec(body)
            .map_err(|error| unavailable(Cause::of(error).context(call)))?;
        self.link
            .request(self.subject(call), HeaderMap::new(), body.into())
            .await
            .map_err(|error| error.into_error(call))
    }

    /// Makes a call. The inner error is JetStream's refusal, which is left for the caller to sort.
    pub async fn try_call<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &impl Serialize,
    ) -> BusResult<Result<T, jetstream::Error>> {
        let Some(answer) = self.request(call, body).await? else {
            return Err(unavailable(format!(
                "{call}: JetStream is not running, or has no leader"
            )));
        };
        match serde_json::from_slice(&answer.payload) {
            Ok(Response::Ok(answer)) => Ok(Ok(answer)),
            Ok(Response::Err { error }) => Ok(Err(error)),
            Err(error) => {
                let context = format!("{call}: the answer cannot be read");
                Err(unavailable(Cause::of(error).context(&context)))
            }
        }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &impl Serialize,
    ) -> BusResult<T> {
        let answer = self.try_call(call, body).await?;
        answer.map_err(|error| call_refused(call, error))
    }

    /// Makes a call, and returns `None` if it is refused with the code `absent`.
    pub async fn look_up<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &impl Serialize,
        absent: ErrorCode,
    ) -> BusResult<Option<T>> {
        match self.try_call(call, body).await? {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.error_code() == absent => Ok(None),
            Err(error) => Err(call_refused(call, error)),
        }
    }
}
