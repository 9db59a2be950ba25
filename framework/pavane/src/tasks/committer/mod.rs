//! Gathers the inputs that are waiting into turns.
//!
//! A *lane* commits one turn after another. Each turn takes whatever piled up during the last one,
//! so a busy service makes few commits and an idle one adds no delay.

mod blocked;
mod lane;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

use self::lane::Lane;
use super::dispatch::Dispatcher;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::turns::{Queues, Request};
use crate::random::Random;
use crate::store::{Isolation, Store};
use crate::turn::TurnFactory;

const MAX_INPUTS_PER_TURN: usize = 512;
/// How long a turn that has emptied the queue runs before another lane may start one.
const HEAD_START: Duration = Duration::from_millis(20);
/// Renewals of claims pile up for this long, so that a few turns a second renew any number of them.
const RENEWAL_PAUSE: Duration = Duration::from_millis(200);
const MAX_RENEWALS_PER_TURN: usize = 4096;

pub(crate) struct Committer {
    pub store: Arc<dyn Store>,
    pub factory: Arc<TurnFactory>,
    pub dispatcher: Arc<Dispatcher>,
    pub lifecycle: Arc<Lifecycle>,
    pub random: Arc<Random>,
    /// Whether any step or reaction of the service runs SQL.
    pub has_sql_handlers: bool,
}

impl Committer {
    pub fn spawn(self, queues: Queues) {
        let committer = Arc::new(self);
        let inputs = Arc::new(Mutex::new(queues.inputs));
        let lanes = if committer.has_several_lanes() {
            committer.store.lanes()
        } else {
            1
        };
        for _ in 0..lanes {
            committer
                .lifecycle
                .spawn(committer.clone().commit_inputs(inputs.clone()));
        }
        committer
            .lifecycle
            .spawn(committer.clone().commit_renewals(queues.renewals));
    }

    /// Users' statements can take any time. So where turns can overlap, a slow one leaves other
    /// lanes free.
    fn has_several_lanes(&self) -> bool {
        self.has_sql_handlers && self.store.overlaps()
    }

    fn inputs_per_turn(&self) -> usize {
        if !self.has_several_lanes() {
            MAX_INPUTS_PER_TURN
        } else if self.store.can_share_turns() {
            self.factory.paced_inputs()
        } else {
            1
        }
    }

    async fn commit_inputs(self: Arc<Self>, queue: Arc<Mutex<mpsc::Receiver<Request>>>) {
        let isolation = if self.has_sql_handlers {
            Isolation::AsConfigured
        } else {
            Isolation::ReadCommitted
        };
        let mut lane = Lane::new(&self, "handling of events and calls", isolation);
        loop {
            let mut requests = Vec::new();
            let receive = async {
                let mut queue = queue.lock().await;
                let limit = self.inputs_per_turn();
                let has_emptied_queue = queue.recv_many(&mut requests, limit).await < limit;
                (queue, has_emptied_queue)
            };
            let Some((queue, has_emptied_queue)) = lane.wait_for(receive).await else {
                continue;
            };
            if requests.is_empty() {
                return;
            }

            let mut committing = std::pin::pin!(lane.commit_all(requests));
            // While this lane holds the queue, new inputs pile up for one turn and do not each take
            // a lane.
            if self.has_several_lanes()
                && has_emptied_queue
                && timeout(HEAD_START, &mut committing).await.is_ok()
            {
                continue;
            }
            drop(queue);
            committing.await;
        }
    }

    async fn commit_renewals(self: Arc<Self>, mut queue: mpsc::Receiver<Request>) {
        // At a stricter level, these frequent commits would abort every SQL handler that takes a
        // while.
        let mut lane = Lane::new(&self, "renewal of claims", Isolation::ReadCommitted);
        loop {
            let mut requests = Vec::new();
            let receive = queue.recv_many(&mut requests, MAX_RENEWALS_PER_TURN);
            match lane.wait_for(receive).await {
                None => continue,
                Some(0) => return,
                Some(_) => lane.commit_all(requests).await,
            }
            if queue.len() < MAX_RENEWALS_PER_TURN {
                lane.wait_for(sleep(RENEWAL_PAUSE)).await;
            }
        }
    }
}
