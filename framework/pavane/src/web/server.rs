//! Accepts connections within a server's limits, and closes those that do nothing.
//!
//! Each connection needs a slot. When none is free, the connection that has been idle longest gives up its own. If all
//! are busy, the newcomer is kept just long enough to be told so, or to have a probe answered.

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

/// Requests that still wait this long into a shutdown are cut off. Their sagas go on.
const LAST_REQUESTS: Duration = Duration::from_secs(2);
/// A connection that has been idle for this long may lose its slot to a newcomer. One without a slot is closed.
const BRIEFLY_IDLE: Duration = Duration::from_secs(1);
/// How long a connection that is being closed has to say goodbye.
const GOODBYE: Duration = Duration::from_millis(100);
/// How long a newcomer waits for an idle connection to close.
const SLOT_PATIENCE: Duration = Duration::from_millis(300);
/// The size of an HTTP/1 connection's buffer, and so of the largest head.
const MAX_HEAD_BYTES: usize = 32 << 10;
/// The rest are for the stores, outside calls and a second server.
const FILES_PER_CONNECTION: u64 = 3;

struct Server {
    limits: HttpLimits,
    protocols: Builder<TokioExecutor>,
    admission: Admission,
    slots: Arc<Semaphore>,
    /// Wakes idle connections in the order in which they became idle.
    slot_wanted: Notify,
    shutdown: CancellationToken,
}

pub(super) async fn run(
    mut listener: TcpListener,
    routes: Router,
    limits: HttpLimits,
    shutdown: CancellationToken,
) {
    let limits = within_file_limit(limits);
    let mut protocols = Builder::new(TokioExecutor::new());
    protocols.http1().max_buf_size(MAX_HEAD_BYTES);
    // WebSockets over HTTP/2 need it.
    protocols.http2().enable_connect_protocol();
    let server = Arc::new(Server {
        limits,
        protocols,
        admission: Admission::new(routes, limits),
        slots: Arc::new(Semaphore::new(limits.max_connections)),
        slot_wanted: Notify::new(),
        shutdown: shutdown.clone(),
    });
    // Connections without a slot take files too. Past this many, they wait in the kernel's queue.
    let newcomers = Arc::new(Semaphore::new((limits.max_connections / 8).max(16)));
    let connections = TaskTracker::new();
    let accepting = async {
        while let Ok(newcomer) = newcomers.clone().acquire_owned().await {
            let (socket, _) = Listener::accept(&mut listener).await;
            connections.spawn(server.clone().admit(socket, newcomer));
        }
    };
    shutdown.run_until_cancelled(accepting).await;
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// Raises the process's soft limit on open files as far as the connections need, and its hard limit allows.
fn within_file_limit(mut limits: HttpLimits) -> HttpLimits {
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
    async fn admit(self: Arc<Self>, socket: TcpStream, newcomer: OwnedSemaphorePermit) {
        match self.take_slot().await {
            Some(_slot) => {
                drop(newcomer);
                self.serve(socket, Slot::Held).await;
            }
            None => self.serve(socket, Slot::Denied).await,
        }
    }

    async fn take_slot(&self) -> Option<OwnedSemaphorePermit> {
        if let Ok(slot) = self.slots.clone().try_acquire_owned() {
            return Some(slot);
        }
        self.slot_wanted.notify_one();
        timeout(SLOT_PATIENCE, self.slots.clone().acquire_owned())
            .await
            .ok()?
            .ok()
    }

    async fn serve(self: &Arc<Self>, socket: TcpStream, slot: Slot) {
        let _ = socket.set_nodelay(true);
        let activity = Activity::default();
        let service = service_fn(|request| {
            let server = self.clone();
            let in_progress = activity.begin_request();
            async move { Ok::<_, Infallible>(server.admission.answer(request, slot, in_progress).await) }
        });
        let mut connection = pin!(
            self.protocols
                .serve_connection_with_upgrades(TokioIo::new(socket), service)
        );
        tokio::select! { biased;
            _ = &mut connection => return,
            () = self.shutdown.cancelled() => {}
            () = self.should_close(&activity, slot) => {}
        }
        // A request may have arrived at this very moment, and it is still answered.
        connection.as_mut().graceful_shutdown();
        tokio::select! { biased;
            _ = connection => {}
            () = async { self.shutdown.cancelled().await; sleep(LAST_REQUESTS).await } => {}
            () = activity.until(|state| self.patience_when_closing(state)) => {}
        }
    }

    async fn should_close(&self, activity: &Activity, slot: Slot) {
        if slot == Slot::Denied {
            let _ = timeout(BRIEFLY_IDLE, activity.first_request()).await;
        } else {
            activity.until(|state| self.patience(state)).await;
        }
    }

    /// Returns once a connection has been in this state for too long.
    async fn patience(&self, state: State) {
        let longest = match state {
            State::Handling => return std::future::pending().await,
            State::Sending => return sleep(self.limits.read_timeout).await,
            State::New => self.limits.read_timeout,
            State::Idle => self.limits.idle_timeout,
        };
        let evicted = async {
            sleep(BRIEFLY_IDLE).await;
            self.slot_wanted.notified().await;
        };
        let _ = timeout(longest, evicted).await;
    }

    /// As [`Self::patience`], for a connection that has been told to close.
    async fn patience_when_closing(&self, state: State) {
        match state {
            State::Handling => std::future::pending().await,
            State::Sending => sleep(LAST_REQUESTS).await,
            State::New | State::Idle => sleep(GOODBYE).await,
        }
    }
}
