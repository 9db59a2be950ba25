//! The simulated process of one replica: the points at which it can crash or freeze, and its
//! network connections.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::environment::{Environment, RandomFault};
use crate::store::ANSWER_TIMEOUT;

const MAX_FREEZE: Duration = Duration::from_secs(15);
const MAX_DELAY: Duration = Duration::from_millis(20);
/// How long it takes to learn that a connection is refused.
const REFUSAL_DELAY: Duration = Duration::from_millis(100);

/// One of the two servers that a replica needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Server {
    Store,
    Broker,
}

/// A time during which a replica cannot reach a server.
#[derive(Clone, Copy)]
pub(super) struct Outage {
    pub server: Server,
    /// Requests are not refused, but hang until the outage is over.
    pub is_silent: bool,
    pub until: Instant,
}

/// A replica's process, from its start to its death. A replica that is started again gets a new
/// one.
pub(super) struct Process {
    pub environment: Arc<Environment>,
    /// Cancelling this is a crash: every task of the replica ends at once.
    pub killed: CancellationToken,
    outages: Mutex<Vec<Outage>>,
}

impl Process {
    pub fn new(environment: Arc<Environment>, killed: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            environment,
            killed,
            outages: Mutex::default(),
        })
    }

    pub fn begin_outage(&self, outage: Outage) {
        self.outages.lock().push(outage);
    }

    /// The outage that keeps this process from the server at present.
    pub fn outage(&self, server: Server) -> Option<Outage> {
        let mut outages = self.outages.lock();
        outages.retain(|outage| Instant::now() < outage.until);
        outages
            .iter()
            .find(|outage| outage.server == server)
            .copied()
    }

    /// Passes a fault point on the way to the server, and tells whether the request arrives.
    pub async fn send_request(&self, server: Server) -> bool {
        self.fault_point().await;
        self.can_reach(server).await
    }

    /// Whether the server can be reached. On a silent connection this waits until the request is
    /// delivered late, the connection breaks, or the replica gives up on it.
    pub async fn can_reach(&self, server: Server) -> bool {
        let Some(outage) = self.outage(server) else {
            return true;
        };
        if !outage.is_silent {
            sleep(REFUSAL_DELAY).await;
            return false;
        }
        if outage.until > Instant::now() + ANSWER_TIMEOUT {
            sleep(ANSWER_TIMEOUT).await;
            return false;
        }
        sleep_until(outage.until).await;
        !self.killed.is_cancelled() && self.environment.one_in(2)
    }

    /// May crash, freeze or delay the process. There is one before and after each commit, publish,
    /// delivery and acknowledgement. For a dead process it never returns.
    pub async fn fault_point(&self) {
        let environment = &self.environment;
        if environment.should_inject(RandomFault::Crash) {
            self.killed.cancel();
        } else if environment.should_inject(RandomFault::Freeze) {
            sleep(environment.up_to(MAX_FREEZE)).await;
        } else if environment.should_inject(RandomFault::Delay) {
            sleep(environment.up_to(MAX_DELAY)).await;
        }

        if self.killed.is_cancelled() {
            std::future::pending().await
        }
    }
}
