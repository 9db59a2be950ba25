//! What a replica knows of its place among the replicas that share its store.

use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{Name, Timestamp};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Error;

/// How long a replica's place in the roster, and so the leader's lease, lasts unless it is renewed.
/// With one heartbeat to notice, a dead leader is replaced within 8 s.
pub(crate) const LEASE: Duration = Duration::from_secs(6);

/// The election task writes this after each heartbeat, and the other tasks read it.
pub(crate) struct Membership {
    /// This replica's id.
    pub replica: Name,
    view: Mutex<RosterView>,
    last_heartbeat: Mutex<Option<LastHeartbeat>>,
    heartbeat_wanted: Notify,
}

/// What the last heartbeat showed.
#[derive(Clone, Copy, Default)]
pub(crate) struct RosterView {
    /// If this replica leads: when its lease runs out.
    pub leads_until: Option<Instant>,
    pub has_peers: bool,
    /// Some live replica runs another build, as during a rolling deploy.
    pub has_mixed_builds: bool,
    /// The store's time at the heartbeat.
    pub store_time: Timestamp,
    /// If replicas have been dying one after another: when the last one was found dead.
    pub last_crash_in_loop: Timestamp,
}

/// When the store was last asked to renew this replica's place, and what went wrong.
#[derive(Clone)]
pub(crate) struct LastHeartbeat {
    pub at: Instant,
    pub error: Option<Error>,
}

impl Membership {
    pub fn new(replica: Name) -> Self {
        Self {
            replica,
            view: Mutex::default(),
            last_heartbeat: Mutex::new(None),
            heartbeat_wanted: Notify::new(),
        }
    }

    pub fn update(&self, view: RosterView) {
        *self.view.lock() = view;
    }

    pub fn is_leader(&self) -> bool {
        self.view.lock().leads_until.is_some()
    }

    /// When this replica's lease runs out. If that time has passed, it stops being the leader.
    pub fn lease_end(&self) -> Option<Instant> {
        let mut view = self.view.lock();
        view.leads_until.take_if(|until| *until <= Instant::now());
        view.leads_until
    }

    pub fn has_peers(&self) -> bool {
        self.view.lock().has_peers
    }

    /// See [`RosterView::has_mixed_builds`].
    pub fn has_mixed_builds(&self) -> bool {
        self.view.lock().has_mixed_builds
    }

    /// The store's time at the last heartbeat.
    pub fn store_time(&self) -> Timestamp {
        self.view.lock().store_time
    }

    /// Work that was due up to this time may be what has been killing replicas.
    pub fn last_crash_in_loop(&self) -> Timestamp {
        self.view.lock().last_crash_in_loop
    }

    /// Whether work that was due at this time may be what has been killing replicas.
    pub fn may_have_crashed_on(&self, due: Timestamp) -> bool {
        due <= self.last_crash_in_loop()
    }

    pub fn note_heartbeat(&self, error: Option<Error>) {
        let at = Instant::now();
        *self.last_heartbeat.lock() = Some(LastHeartbeat { at, error });
    }

    pub fn last_heartbeat(&self) -> Option<LastHeartbeat> {
        self.last_heartbeat.lock().clone()
    }

    /// Asks the election task to read the roster now, and not at its next heartbeat.
    pub fn request_heartbeat(&self) {
        self.heartbeat_wanted.notify_one();
    }

    pub async fn until_heartbeat_is_requested(&self) {
        self.heartbeat_wanted.notified().await;
    }
}
