//! Lets a request through to the routes if it fits in the server's limits, and refuses it otherwise.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, StatusCode, Version, header};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tower::ServiceExt;

use super::activity::InProgress;
use super::{LIVENESS, READINESS, refusal, try_later};
use crate::HttpLimits;

/// A body of up to this size takes no room. The limit on requests bounds the total of those.
const SMALL_BODY_BYTES: usize = 8 << 10;
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long the rest of a refused body is read for.
const LINGER: Duration = Duration::from_secs(5);

/// Whether a request's connection is within the limit on connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Held,
    Denied,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Refusal {
    Connections,
    Requests,
    Bytes,
    TooLarge,
    TooSlow,
    BrokenBody,
}

pub(super) struct Admission {
    routes: Router,
    limits: HttpLimits,
    requests: Semaphore,
    /// One permit for each byte of `max_bytes`.
    room: Arc<Semaphore>,
    refused: Counter<u64>,
}

impl Admission {
    pub fn new(routes: Router, mut limits: HttpLimits) -> Self {
        limits.max_bytes = limits.max_bytes.min(Semaphore::MAX_PERMITS);
        let meter = opentelemetry::global::meter("pavane");
        Self {
            // This makes each route ready once, instead of for each request.
            routes: routes.with_state(()),
            limits,
            requests: Semaphore::new(limits.max_connections),
            room: Arc::new(Semaphore::new(limits.max_bytes)),
            refused: meter
                .u64_counter("pavane.http.refused")
                .with_description("Requests past a limit")
                .build(),
        }
    }

    pub async fn answer(
        &self,
        request: Request<Incoming>,
        slot: Slot,
        in_progress: InProgress,
    ) -> Response {
        let (head, mut body) = request.into_parts();
        let is_http1 = head.version < Version::HTTP_2;
        let waits_for_consent = head.headers.contains_key(header::EXPECT);
        let changes_nothing = head.method.is_safe();
        let mut response = match self.handle(head, &mut body, slot).await {
            Ok(response) => self.send(response, changes_nothing, in_progress),
            Err(why) => {
                // Many clients send the whole body before they read. Closing on them would lose the refusal.
                if is_http1 && !waits_for_consent && why != Refusal::TooSlow {
                    let _ = timeout(LINGER, async {
                        while let Some(Ok(_)) = body.frame().await {}
                    })
                    .await;
                }
                self.refuse(why)
            }
        };
        if is_http1 && (slot == Slot::Denied || response.status() == StatusCode::REQUEST_TIMEOUT) {
            response
                .headers_mut()
                .insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn handle(
        &self,
        head: Parts,
        body: &mut Incoming,
        slot: Slot,
    ) -> Result<Response, Refusal> {
        // A busy process must not be taken for a dead one.
        if [READINESS, LIVENESS].contains(&head.uri.path()) && body.is_end_stream() {
            return Ok(self.route(head, Body::empty()).await);
        }
        if slot == Slot::Denied {
            return Err(Refusal::Connections);
        }
        let _request = self.requests.try_acquire().map_err(|_| Refusal::Requests)?;
        let (body, _room) = timeout(self.limits.read_timeout, self.read(body))
            .await
            .map_err(|_| Refusal::TooSlow)??;
        Ok(self.route(head, body.into()).await)
    }

    async fn route(&self, head: Parts, body: Body) -> Response {
        let Ok(response) = self
            .routes
            .clone()
            .oneshot(Request::from_parts(head, body))
            .await;
        response
    }

    /// Makes an answer keep what it needs until it has been sent.
    fn send(&self, response: Response, changes_nothing: bool, in_progress: InProgress) -> Response {
        let Some(size) = response.body().size_hint().exact() else {
            // An event stream goes on long after its route has returned.
            return keeping(response, in_progress);
        };
        let size = usize::try_from(size).unwrap_or(usize::MAX);
        if size <= SMALL_BODY_BYTES {
            return response;
        }
        // A caller must hear what became of a change, so that answer is sent even without room.
        let room = self.take_room(size.min(self.limits.max_bytes));
        if room.is_none() && changes_nothing {
            return self.refuse(Refusal::Bytes);
        }
        keeping(response, (room, in_progress.begin_sending()))
    }

    /// Room is taken as the bytes arrive, so a client cannot hold any by merely announcing a large body.
    async fn read(
        &self,
        body: &mut Incoming,
    ) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>), Refusal> {
        let mut bytes = Vec::new();
        let mut room: Option<OwnedSemaphorePermit> = None;
        loop {
            if bytes.len() as u64 + body.size_hint().lower() > self.limits.max_bytes as u64 {
                return Err(Refusal::TooLarge);
            }
            if bytes.len() > SMALL_BODY_BYTES {
                let taken = room.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
                let more = self.take_room(bytes.len() - taken).ok_or(Refusal::Bytes)?;
                match &mut room {
                    Some(room) => room.merge(more),
                    None => room = Some(more),
                }
            }
            let Some(frame) = body.frame().await else {
                return Ok((bytes, room));
            };
            if let Some(data) = frame.map_err(|_| Refusal::BrokenBody)?.data_ref() {
                bytes.extend_from_slice(data);
            }
        }
    }

    fn take_room(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.room
            .clone()
            .try_acquire_many_owned(u32::try_from(bytes).unwrap_or(u32::MAX))
            .ok()
    }

    fn refuse(&self, why: Refusal) -> Response {
        let HttpLimits {
            max_connections,
            max_bytes,
            read_timeout,
            ..
        } = self.limits;
        let busy = |limit: String| {
            let error = format!("the server is at its limit of {limit}. Try again shortly");
            try_later(StatusCode::SERVICE_UNAVAILABLE, error, RETRY_AFTER)
        };
        let (reason, response) = match why {
            Refusal::Connections => (
                "connections",
                busy(format!("{max_connections} connections")),
            ),
            Refusal::Requests => (
                "requests",
                busy(format!("{max_connections} requests in progress")),
            ),
            Refusal::Bytes => ("bytes", busy(format!("{max_bytes} bytes in flight"))),
            Refusal::TooLarge => {
                let error =
                    format!("the body is over the server's limit of {max_bytes} bytes in flight");
                ("too_large", refusal(StatusCode::PAYLOAD_TOO_LARGE, error))
            }
            Refusal::TooSlow => {
                let error = format!(
                    "the body did not arrive within {}",
                    humantime::format_duration(read_timeout)
                );
                (
                    "too_slow",
                    try_later(StatusCode::REQUEST_TIMEOUT, error, RETRY_AFTER),
                )
            }
            Refusal::BrokenBody => {
                return refusal(
                    StatusCode::BAD_REQUEST,
                    "the body was cut short or malformed",
                );
            }
        };
        self.refused.add(1, &[KeyValue::new("reason", reason)]);
        response
    }
}

/// Drops `guard` once the connection has written the whole body, or has been closed.
fn keeping<T: Send + Sync + 'static>(response: Response, guard: T) -> Response {
    struct Chunk<T> {
        bytes: Bytes,
        _guard: Arc<T>,
    }

    impl<T> AsRef<[u8]> for Chunk<T> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    let guard = Arc::new(guard);
    let guarded = move |bytes| {
        Bytes::from_owner(Chunk {
            bytes,
            _guard: guard.clone(),
        })
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&guarded))))
}
