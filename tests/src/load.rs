//! Callers that place orders, and hold the shop to what it tells them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::books::{final_status, order};
use crate::system::System;
use crate::{eventually, http};

/// Callers that each repeat a request until it is accepted.
pub struct Load {
    callers: JoinSet<()>,
    /// Reads the order that was settled last, over and over.
    reader: JoinSet<()>,
    shared: Arc<Shared>,
}

struct Shared {
    client: reqwest::Client,
    ports: Vec<u16>,
    wait: f64,
    /// A store may go back, and so lose a start that had not reached its journal.
    may_lose_starts: bool,
    next: AtomicUsize,
    limit: AtomicUsize,
    /// The orders whose callers were last told that they are pending.
    pending: Mutex<BTreeSet<usize>>,
    /// The orders that were found missing after they had been started.
    lost: Mutex<BTreeSet<usize>>,
    last_settled: Mutex<Option<usize>>,
}

impl Shared {
    fn url(&self, number: usize) -> String {
        format!(
            "http://127.0.0.1:{}/orders/order-{number}",
            fastrand::choice(&self.ports).unwrap()
        )
    }

    fn take_number(&self) -> Option<usize> {
        let advance = |at| (at < self.limit.load(Ordering::SeqCst)).then_some(at + 1);
        self.next
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, advance)
            .ok()
    }

    async fn place(&self, number: usize) {
        for _ in 0..3000 {
            let asked = Instant::now();
            let request = self
                .client
                .put(format!("{}?wait={}", self.url(number), self.wait));
            match http::send(request.json(&order(number).0)).await {
                (200, body) if body["status"] == "pending" => {
                    self.pending.lock().insert(number);
                    return;
                }
                (200, body) => {
                    assert_eq!(
                        body["status"],
                        final_status(number),
                        "order {number}: {body}"
                    );
                    // An answer at the end of the wait is a plain read, which may be ahead of the journal.
                    if asked.elapsed().as_secs_f64() < self.wait {
                        *self.last_settled.lock() = Some(number);
                    }
                    return;
                }
                (0 | 503, _) => {}
                (status, body) => panic!("order {number}: {status} {body}"),
            }
            sleep(Duration::from_millis(100)).await;
        }
        panic!("order {number} is never accepted");
    }

    /// Once a caller has heard that an order is settled, no replica may say anything else of it.
    async fn reread_settled(&self) {
        loop {
            sleep(Duration::from_millis(20)).await;
            let Some(number) = *self.last_settled.lock() else {
                continue;
            };
            let (status, body) = http::send(self.client.get(self.url(number))).await;
            let holds = matches!(status, 0 | 503) || body["status"] == final_status(number);
            assert!(
                holds,
                "order {number} was settled, and is now answered with {status} {body}"
            );
        }
    }

    async fn exists(&self, number: usize) -> bool {
        let ask = async || match http::send(self.client.get(self.url(number))).await {
            (200, _) => Some(true),
            (404, _) => Some(false),
            _ => None,
        };
        eventually("an order can be read", ask).await
    }
}

impl Load {
    /// Each caller waits up to `wait` seconds for an order before it places the next, so with 0 they pile up.
    pub fn start(system: &System, orders: usize, callers: usize, wait: f64) -> Self {
        Self::new(system, orders, callers, wait, false)
    }

    /// An endless load for a shop whose stores will go back. That may lose a start which has not reached the journal,
    /// so a caller who was told no verdict places a missing order again. Nothing else is ever asked for twice.
    pub fn through_failovers(system: &System, callers: usize, wait: f64) -> Self {
        let mut load = Self::new(system, usize::MAX, callers, wait, true);
        let shared = load.shared.clone();
        load.reader
            .spawn(async move { shared.reread_settled().await });
        load
    }

    fn new(
        system: &System,
        orders: usize,
        callers: usize,
        wait: f64,
        may_lose_starts: bool,
    ) -> Self {
        let shared = Arc::new(Shared {
            client: http::builder()
                .timeout(Duration::from_secs_f64(wait + 3.0))
                .build()
                .unwrap(),
            ports: system
                .of("orders")
                .into_iter()
                .map(|at| system.replicas[at].port)
                .collect(),
            wait,
            may_lose_starts,
            next: 0.into(),
            limit: orders.into(),
            pending: Mutex::default(),
            lost: Mutex::default(),
            last_settled: Mutex::default(),
        });
        let mut load = Self {
            callers: JoinSet::new(),
            reader: JoinSet::new(),
            shared,
        };
        for _ in 0..callers {
            let shared = load.shared.clone();
            load.callers.spawn(async move {
                while let Some(number) = shared.take_number() {
                    shared.place(number).await;
                }
            });
        }
        load
    }

    pub fn placed(&self) -> usize {
        self.shared.next.load(Ordering::SeqCst)
    }

    /// Waits until this many more orders have been placed.
    pub async fn advance(&self, more: usize) {
        let goal = (self.placed() + more).min(self.shared.limit.load(Ordering::SeqCst));
        eventually("the load moves on", async || {
            (self.placed() >= goal).then_some(())
        })
        .await;
    }

    /// Lets the load go on until it has placed at least this many orders, and returns how many it did.
    pub async fn end_at(self, orders: usize) -> usize {
        self.tally_at(orders).await.orders
    }

    /// As [`Self::end_at`], and also tells how many starts were lost.
    pub async fn tally_at(mut self, orders: usize) -> Tally {
        let shared = self.shared.clone();
        shared.limit.store(orders, Ordering::SeqCst);
        std::mem::take(&mut self.callers).join_all().await;
        if let Some(Err(failure)) = self.reader.try_join_next() {
            std::panic::resume_unwind(failure.into_panic());
        }
        if shared.may_lose_starts {
            let pending = std::mem::take(&mut *shared.pending.lock());
            for number in pending {
                if !shared.exists(number).await {
                    shared.lost.lock().insert(number);
                    shared.place(number).await;
                }
            }
        }
        Tally {
            orders: self.placed(),
            lost_starts: shared.lost.lock().len(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Tally {
    pub orders: usize,
    /// These were placed again. Had the first start been published, the books would show two.
    pub lost_starts: usize,
}
