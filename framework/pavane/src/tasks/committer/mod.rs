//! The loops that gather waiting inputs into turns.

pub(crate) mod blocked;
pub(crate) mod lane;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

use self::lane::Lane;
use crate::handles::turns::{Queues, Request};
use crate::shared::Shared;
use crate::store::Isolation;

/// A turn takes whatever piled up during the last one, up to this.
const TURN_INPUTS: usize = 512;
/// How long a turn that took all there was runs before another lane may start one.
const HEAD_START: Duration = Duration::from_millis(20);
/// Renewals of claims pile up for this long, so that a few turns a second renew any number of them.
const RENEWAL_PAUSE: Duration = Duration::from_millis(200);
const TURN_RENEWALS: usize = 4096;

pub(crate) fn spawn(shared: &Arc<Shared>, queues: Queues) {
    let inputs = Arc::new(Mutex::new(queues.inputs));
    // Users' statements take any time, so where turns can overlap a slow one leaves other lanes free.
    let overlaps = shared.service.registry.runs_sql() && shared.database.store.overlaps();
    let lanes = if overlaps {
        shared.database.store.lanes()
    } else {
        1
    };
    for _ in 0..lanes {
        shared
            .lifecycle
            .spawn(serve_inputs(shared.clone(), inputs.clone(), overlaps));
    }
    shared
        .lifecycle
        .spawn(serve_renewals(shared.clone(), queues.renewals));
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
            let limit = match (overlaps, shared.database.store.can_share_turns()) {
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
