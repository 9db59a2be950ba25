//! Lets a request through to the routes if it fits in the server's limits, and rejects it
//! otherwise.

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
use super::probes::{LIVENESS, READINESS};
use super::rejection::Rejection;
use crate::HttpLimits;

/// A body of up to this size does not count against `max_bytes`. The limit on requests bounds the
/// total of such bodies.
const SMALL_BODY_BYTES: usize = 8 << 10;
/// How long the server goes on reading the body of a request that it has rejected.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a request's connection is within the limit on connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Held,
    Denied,
}

/// The routes, behind the limits on requests and on bytes.
pub(super) struct Admission {
    routes: Router,
    limits: HttpLimits,
    /// One permit for each request that may be in progress.
    requests: Semaphore,
    /// One permit for each byte of `max_bytes`.
    room: Arc<Semaphore>,
    rejected: Counter<u64>,
}

/// A request's whole body, and the room that it takes unless it is small.
#[derive(Default)]
struct BufferedBody {
    bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

impl Admission {
    pub fn new(routes: Router, mut limits: HttpLimits) -> Self {
        limits.max_bytes = limits.max_bytes.min(Semaphore::MAX_PERMITS);
        let rejected = opentelemetry::global::meter("pavane")
            .u64_counter("pavane.http.refused")
            .with_description("Requests past a limit")
            .build();
        Self {
            // Giving the state here prepares each route once. Otherwise axum does that for each
            // request.
            routes: routes.with_state(()),
            limits,
            requests: Semaphore::new(limits.max_connections),
            room: Arc::new(Semaphore::new(limits.max_bytes)),
            rejected,
        }
    }

    /// Answers a request, with its route's response or with a rejection.
    pub async fn answer(
        &self,
        request: Request<Incoming>,
        slot: Slot,
        in_progress: InProgress,
    ) -> Response {
        let (head, mut body) = request.into_parts();
        let is_http1 = head.version < Version::HTTP_2;
        let expects_continue = head.headers.contains_key(header::EXPECT);
        let changes_nothing = head.method.is_safe();

        let mut response = match self.handle(head, &mut body, slot).await {
            Ok(response) => self.prepare_to_send(response, changes_nothing, in_progress),
            Err(rejection) => {
                // Many clients send the whole body before they read. If the connection were closed
                // under them, they would never see the rejection.
                if is_http1 && !expects_continue && rejection != Rejection::BodyTooSlow {
                    let _ = timeout(DISCARD_TIMEOUT, discard(&mut body)).await;
                }
                self.reject(rejection)
            }
        };

        let must_close = slot == Slot::Denied || response.status() == StatusCode::REQUEST_TIMEOUT;
        if is_http1 && must_close {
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
    ) -> Result<Response, Rejection> {
        // Probes pass every limit, so that a busy process is not taken for a dead one.
        let is_probe = matches!(head.uri.path(), READINESS | LIVENESS) && body.is_end_stream();
        if is_probe {
            return Ok(self.call_route(head, Body::empty()).await);
        }

        if slot == Slot::Denied {
            return Err(Rejection::TooManyConnections);
        }
        let Ok(_request_permit) = self.requests.try_acquire() else {
            return Err(Rejection::TooManyRequests);
        };
        let Ok(read) = timeout(self.limits.read_timeout, self.read_body(body)).await else {
            return Err(Rejection::BodyTooSlow);
        };

        let BufferedBody { bytes, room } = read?;
        let response = self.call_route(head, bytes.into()).await;
        drop(room);
        Ok(response)
    }

    async fn call_route(&self, head: Parts, body: Body) -> Response {
        let request = Request::from_parts(head, body);
        let Ok(response) = self.routes.clone().oneshot(request).await;
        response
    }

    /// Makes a large or streaming response count against the limits until it has been sent.
    fn prepare_to_send(
        &self,
        response: Response,
        changes_nothing: bool,
        in_progress: InProgress,
    ) -> Response {
        let Some(size) = response.body().size_hint().exact() else {
            // An event stream goes on long after its route has returned.
            return hold_until_sent(response, in_progress);
        };
        let size = usize::try_from(size).unwrap_or(usize::MAX);
        if size <= SMALL_BODY_BYTES {
            return response;
        }

        // A caller must learn what became of a change, so the response to a change is sent even
        // without room.
        let room = self.take_room(size.min(self.limits.max_bytes));
        if room.is_none() && changes_nothing {
            return self.reject(Rejection::TooManyBytes);
        }
        hold_until_sent(response, (room, in_progress.begin_sending()))
    }

    /// Room is taken as the bytes arrive, so a client cannot hold any by merely announcing a large
    /// body.
    async fn read_body(&self, body: &mut Incoming) -> Result<BufferedBody, Rejection> {
        let mut buffered = BufferedBody::default();
        loop {
            let least_size = buffered.bytes.len() as u64 + body.size_hint().lower();
            if least_size > self.limits.max_bytes as u64 {
                return Err(Rejection::BodyTooLarge);
            }
            if buffered.bytes.len() > SMALL_BODY_BYTES {
                self.grow_room(&mut buffered)?;
            }

            let frame = match body.frame().await {
                Some(Ok(frame)) => frame,
                Some(Err(_)) => return Err(Rejection::BodyBroken),
                None => return Ok(buffered),
            };
            if let Some(data) = frame.data_ref() {
                buffered.bytes.extend_from_slice(data);
            }
        }
    }

    /// Takes room for those bytes of the body that have none yet.
    fn grow_room(&self, body: &mut BufferedBody) -> Result<(), Rejection> {
        let taken = match &body.room {
            Some(room) => room.num_permits(),
            None => 0,
        };
        let Some(more) = self.take_room(body.bytes.len() - taken) else {
            return Err(Rejection::TooManyBytes);
        };
        match &mut body.room {
            Some(room) => room.merge(more),
            None => body.room = Some(more),
        }
        Ok(())
    }

    fn take_room(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let permits = u32::try_from(bytes).unwrap_or(u32::MAX);
        self.room.clone().try_acquire_many_owned(permits).ok()
    }

    fn reject(&self, rejection: Rejection) -> Response {
        if let Some(reason) = rejection.metric_label() {
            self.rejected.add(1, &[KeyValue::new("reason", reason)]);
        }
        rejection.response(&self.limits)
    }
}

async fn discard(body: &mut Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}

/// Drops `guard` once the connection has written the whole body, or has been closed.
///
/// The connection may keep a chunk in its buffer after it has dropped the body, so each chunk
/// shares the guard.
fn hold_until_sent<T: Send + Sync + 'static>(response: Response, guard: T) -> Response {
    let guard = Arc::new(guard);
    let attach_guard = move |bytes| {
        Bytes::from_owner(GuardedChunk {
            bytes,
            _guard: guard.clone(),
        })
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&attach_guard))))
}

struct GuardedChunk<T> {
    bytes: Bytes,
    _guard: Arc<T>,
}

impl<T> AsRef<[u8]> for GuardedChunk<T> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
