//! Accepts connections within a server's limits, and closes those that do nothing.
//!
//! Each connection needs a slot. When none is free, the connection that has been idle longest gives
//! up its own. If all are busy, the new connection is kept just long enough to be told so, or to
//! have a probe answered.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::activity::{Activity, State};
use super::admission::{Admission, Slot};
use crate::{CancellationToken, HttpLimits};

/// Requests that are still in progress this long into a shutdown are cut off. Their sagas go on.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// A connection that has been idle for this long may lose its slot to a new one. One without a slot
/// is closed.
const EVICTABLE_AFTER: Duration = Duration::from_secs(1);
/// How long an idle connection has to shut down in good order, once it has been told to close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a new connection waits for an idle one to give up its slot.
const SLOT_TIMEOUT: Duration = Duration::from_millis(300);
/// The size of an HTTP/1 connection's buffer, and so of the largest request head.
const MAX_HEAD_BYTES: usize = 32 << 10;
/// Connections get one in this many of the files that the process may open. The rest are for the
/// stores, outside calls and a second server.
const FILES_PER_CONNECTION: u64 = 3;

struct Server {
    limits: HttpLimits,
    protocols: Builder<TokioExecutor>,
    admission: Admission,
    /// One permit for each connection that the limits allow.
    slots: Arc<Semaphore>,
    /// Wakes idle connections in the order in which they became idle.
    slot_wanted: Notify,
    shutdown: CancellationToken,
}

/// Serves the routes until `shutdown` is cancelled and every connection has closed.
pub(super) async fn run(
    mut listener: TcpListener,
    routes: Router,
    limits: HttpLimits,
    shutdown: CancellationToken,
) {
    let limits = fit_to_file_limit(limits);
    let server = Arc::new(Server::new(routes, limits, shutdown.clone()));

    // Connections without a slot take files too. Past this many, they wait in the kernel's queue.
    let waiting_room = Arc::new(Semaphore::new((limits.max_connections / 8).max(16)));
    let connections = TaskTracker::new();
    let accepting = async {
        while let Ok(waiting) = waiting_room.clone().acquire_owned().await {
            let (socket, _) = Listener::accept(&mut listener).await;
            connections.spawn(server.clone().admit(socket, waiting));
        }
    };
    shutdown.run_until_cancelled(accepting).await;

    drop(listener);
    connections.close();
    connections.wait().await;
}

/// Raises the process's soft limit on open files to what the connections need. If the hard limit
/// does not allow that, it lowers the limit on connections.
fn fit_to_file_limit(mut limits: HttpLimits) -> HttpLimits {
    let wanted = (limits.max_connections as u64).saturating_mul(FILES_PER_CONNECTION);
    match rlimit::increase_nofile_limit(wanted) {
        Ok(files) if files < wanted => {
            limits.max_connections = (files / FILES_PER_CONNECTION) as usize;
            tracing::info!(
                "the process may open {files} files, so this HTTP server takes {} connections",
                limits.max_connections
            );
        }
        Ok(_) => {}
        Err(error) => {
            tracing::warn!("the limit on open files cannot be raised to {wanted}: {error}")
        }
    }
    limits.max_connections = limits.max_connections.min(Semaphore::MAX_PERMITS);
    limits
}

impl Server {
    fn new(routes: Router, limits: HttpLimits, shutdown: CancellationToken) -> Self {
        let mut protocols = Builder::new(TokioExecutor::new());
        protocols.http1().max_buf_size(MAX_HEAD_BYTES);
        // WebSockets over HTTP/2 need the extended CONNECT method.
        protocols.http2().enable_connect_protocol();
        Self {
            limits,
            protocols,
            admission: Admission::new(routes, limits),
            slots: Arc::new(Semaphore::new(limits.max_connections)),
            slot_wanted: Notify::new(),
            shutdown,
        }
    }

    /// Serves a new connection. It keeps its place in the waiting room for as long as it has no
    /// slot.
    async fn admit(self: Arc<Self>, socket: TcpStream, waiting: OwnedSemaphorePermit) {
        match self.take_slot().await {
            Some(_slot) => {
                drop(waiting);
                self.serve(socket, Slot::Held).await;
            }
            None => self.serve(socket, Slot::Denied).await,
        }
    }

    /// Takes a free slot, or else that of the connection which has been idle longest.
    async fn take_slot(&self) -> Option<OwnedSemaphorePermit> {
        if let Ok(slot) = self.slots.clone().try_acquire_owned() {
            return Some(slot);
        }

        self.slot_wanted.notify_one();
        match timeout(SLOT_TIMEOUT, self.slots.clone().acquire_owned()).await {
            Ok(Ok(slot)) => Some(slot),
            _ => None,
        }
    }

    async fn serve(self: &Arc<Self>, socket: TcpStream, slot: Slot) {
        let _ = socket.set_nodelay(true);
        let activity = Activity::default();
        let service = service_fn(|request| {
            let server = self.clone();
            let in_progress = activity.begin_request();
            async move {
                let response = server.admission.answer(request, slot, in_progress).await;
                Ok::<_, Infallible>(response)
            }
        });
        let mut connection = pin!(
            self.protocols
                .serve_connection_with_upgrades(TokioIo::new(socket), service)
        );

        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = self.shutdown.cancelled() => {}
            () = self.until_time_to_close(&activity, slot) => {}
        }

        // A request may have arrived at this very moment. A graceful shutdown still answers it.
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            biased;
            _ = connection => {}
            () = self.until_shutdown_grace_ends() => {}
            () = activity.until_timeout(timer_while_closing) => {}
        }
    }

    async fn until_time_to_close(&self, activity: &Activity, slot: Slot) {
        match slot {
            Slot::Held => activity.until_timeout(|state| self.timer(state)).await,
            Slot::Denied => {
                let _ = timeout(EVICTABLE_AFTER, activity.first_request()).await;
            }
        }
    }

    async fn until_shutdown_grace_ends(&self) {
        self.shutdown.cancelled().await;
        sleep(SHUTDOWN_GRACE).await;
    }

    /// Returns once an open connection has been in this state for too long.
    async fn timer(&self, state: State) {
        match state {
            State::Handling => std::future::pending().await,
            State::Sending => sleep(self.limits.read_timeout).await,
            State::New => self.idle_for(self.limits.read_timeout).await,
            State::Idle => self.idle_for(self.limits.idle_timeout).await,
        }
    }

    /// Returns after `longest`, or earlier if a new connection wants the slot.
    async fn idle_for(&self, longest: Duration) {
        let evicted = async {
            sleep(EVICTABLE_AFTER).await;
            self.slot_wanted.notified().await;
        };
        let _ = timeout(longest, evicted).await;
    }
}

/// Returns once a connection that has been told to close has been in this state for too long.
async fn timer_while_closing(state: State) {
    match state {
        State::Handling => std::future::pending().await,
        State::Sending => sleep(SHUTDOWN_GRACE).await,
        State::New | State::Idle => sleep(CLOSE_TIMEOUT).await,
    }
}
