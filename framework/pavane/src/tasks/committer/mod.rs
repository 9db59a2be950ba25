//! The loops that gather waiting inputs into turns.

pub(crate) mod blocked;
pub(crate) mod lane;
pub(crate) mod pace;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use self::lane::Lane;
use crate::Error;
use crate::handles::durable::Commit;
use crate::shared::Shared;
use crate::store::Isolation;
use crate::turn::input::{Input, Reply};

/// Callers wait once this many inputs do.
const QUEUE: usize = 8192;
/// A turn takes whatever piled up during the last one, up to this.
const TURN_INPUTS: usize = 512;
/// How long a turn that took all there was runs before another lane may start one.
const HEAD_START: Duration = Duration::from_millis(20);
/// Renewals of claims pile up for this long, so that a few turns a second renew any number of them.
const RENEWAL_PAUSE: Duration = Duration::from_millis(200);
const TURN_RENEWALS: usize = 4096;

/// An input that was not applied comes back with the error.
pub(crate) type Applied = Result<(Reply, Commit), Box<(Input, Error)>>;

pub(crate) struct Request {
    pub input: Input,
    pub reply: oneshot::Sender<Applied>,
}

/// Where inputs are handed in. Renewals of claims have a queue of their own, so that no backlog makes a claim lapse.
pub(crate) struct Queues {
    pub inputs: mpsc::Sender<Request>,
    pub renewals: mpsc::Sender<Request>,
}

/// The other ends of the [`Queues`].
pub(crate) struct Driver {
    inputs: mpsc::Receiver<Request>,
    renewals: mpsc::Receiver<Request>,
}

impl Driver {
    pub fn new() -> (Self, Queues) {
        let (input_sender, inputs) = mpsc::channel(QUEUE);
        let (renewal_sender, renewals) = mpsc::channel(QUEUE);
        (
            Self { inputs, renewals },
            Queues {
                inputs: input_sender,
                renewals: renewal_sender,
            },
        )
    }

    pub fn spawn(self, shared: &Arc<Shared>) {
        let inputs = Arc::new(Mutex::new(self.inputs));
        // Users' statements take any time, so where turns can overlap a slow one leaves other lanes free.
        let overlaps = shared.registry.runs_sql() && shared.store.overlaps();
        let lanes = if overlaps { shared.store.lanes() } else { 1 };
        for _ in 0..lanes {
            shared.spawn(serve_inputs(shared.clone(), inputs.clone(), overlaps));
        }
        shared.spawn(serve_renewals(shared.clone(), self.renewals));
    }
}

async fn serve_inputs(
    shared: Arc<Shared>,
    requests: Arc<Mutex<mpsc::Receiver<Request>>>,
    overlaps: bool,
) {
    let mut lane = Lane::new(
        shared.clone(),
        "handling of events and calls",
        shared.isolation,
    );
    loop {
        let mut waiting = Vec::new();
        let receive = async {
            let mut queue = requests.lock().await;
            let limit = match (overlaps, shared.store.can_share_turns()) {
                (false, _) => TURN_INPUTS,
                (true, true) => shared.pace.inputs(),
                (true, false) => 1,
            };
            let is_full = queue.recv_many(&mut waiting, limit).await == limit;
            (overlaps && !is_full).then_some(queue)
        };
        let Some(queue) = lane.wait_for(receive).await else {
            continue;
        };
        if waiting.is_empty() {
            return;
        }
        // While this lane holds the queue, inputs pile up for one turn, and do not each take a lane.
        let mut serving = std::pin::pin!(lane.serve_all(waiting));
        if queue.is_none() || timeout(HEAD_START, &mut serving).await.is_err() {
            drop(queue);
            serving.await;
        }
    }
}

async fn serve_renewals(shared: Arc<Shared>, mut requests: mpsc::Receiver<Request>) {
    // At a stricter level, these frequent commits would abort every SQL handler that takes a while.
    let mut lane = Lane::new(shared, "renewal of claims", Isolation::ReadCommitted);
    loop {
        let mut waiting = Vec::new();
        match lane
            .wait_for(requests.recv_many(&mut waiting, TURN_RENEWALS))
            .await
        {
            None => continue,
            Some(0) => return,
            Some(_) => lane.serve_all(waiting).await,
        }
        if requests.len() < TURN_RENEWALS {
            lane.wait_for(sleep(RENEWAL_PAUSE)).await;
        }
    }
}
