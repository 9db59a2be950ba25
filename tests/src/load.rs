//! Callers that place orders with a shop, and check what the shop tells them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::http::{self, NO_ANSWER, Reply};
use crate::orders::Order;
use crate::system::System;
use crate::{eventually, wait_until};

/// How often a caller tries to place one order before the test fails.
const ATTEMPTS: usize = 3000;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Callers that place numbered orders, and repeat each request until it is accepted.
pub struct Load {
    callers: JoinSet<()>,
    /// Only a load through failovers has this task, which keeps reading the order that settled
    /// last.
    reader: JoinSet<()>,
    /// A store may go back in time, and so lose a start that had not reached its journal.
    may_lose_starts: bool,
    state: Arc<State>,
}

/// What a finished load has done.
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    pub orders: usize,
    /// The orders that were missing after they had been started, and were placed again. Had the
    /// first start been published after all, the books would show the order twice.
    pub lost_starts: usize,
}

impl Load {
    /// Each caller waits up to `wait_seconds` for an order to settle before it places the next, so
    /// with 0 the orders pile up.
    pub fn start(system: &System, orders: usize, callers: usize, wait_seconds: f64) -> Self {
        let state = Arc::new(State::new(system, orders, wait_seconds));

        let mut tasks = JoinSet::new();
        for _ in 0..callers {
            let state = state.clone();
            tasks.spawn(async move {
                while let Some(order) = state.take_next_order() {
                    state.place(order).await;
                }
            });
        }
        Self {
            callers: tasks,
            reader: JoinSet::new(),
            may_lose_starts: false,
            state,
        }
    }

    /// An endless load for a shop whose stores will go back in time.
    ///
    /// That may lose a start which has not reached the journal. So at the end, an order is placed
    /// again if it is missing and its caller was never told a verdict. No other order is ever
    /// placed again.
    pub fn through_failovers(system: &System, callers: usize, wait_seconds: f64) -> Self {
        let mut load = Self::start(system, usize::MAX, callers, wait_seconds);
        load.may_lose_starts = true;

        let state = load.state.clone();
        load.reader
            .spawn(async move { state.reread_settled().await });
        load
    }

    /// How many orders the callers have begun to place.
    pub fn placed(&self) -> usize {
        self.state.next_number.load(Ordering::SeqCst)
    }

    /// Waits until this many more orders have been placed.
    pub async fn advance(&self, more: usize) {
        let goal = (self.placed() + more).min(self.state.limit.load(Ordering::SeqCst));
        wait_until("the load moves on", async || self.placed() >= goal).await;
    }

    /// Lets the load go on until it has placed at least this many orders, and returns how many it
    /// has placed. With 0, it places no further order.
    pub async fn end_at(self, orders: usize) -> usize {
        self.tally_at(orders).await.orders
    }

    /// Like [`Self::end_at`], and also tells how many starts were lost.
    pub async fn tally_at(mut self, orders: usize) -> Tally {
        self.state.limit.store(orders, Ordering::SeqCst);
        std::mem::take(&mut self.callers).join_all().await;
        if let Some(Err(failure)) = self.reader.try_join_next() {
            std::panic::resume_unwind(failure.into_panic());
        }

        let mut lost_starts = 0;
        if self.may_lose_starts {
            let pending = std::mem::take(&mut *self.state.pending.lock());
            for number in pending {
                let order = Order { number };
                if !self.state.exists(order).await {
                    lost_starts += 1;
                    self.state.place(order).await;
                }
            }
        }
        Tally {
            orders: self.placed(),
            lost_starts,
        }
    }
}

/// What the tasks of a load share.
struct State {
    client: reqwest::Client,
    /// The ports of the replicas of `orders`.
    ports: Vec<u16>,
    wait_seconds: f64,
    next_number: AtomicUsize,
    /// No order is placed from this number on.
    limit: AtomicUsize,
    /// The numbers of the orders whose callers were told that they are pending.
    pending: Mutex<BTreeSet<usize>>,
    last_settled: Mutex<Option<Order>>,
}

impl State {
    fn new(system: &System, limit: usize, wait_seconds: f64) -> Self {
        let timeout = Duration::from_secs_f64(wait_seconds + 3.0);
        let replicas = system.replicas_of("orders");
        Self {
            client: http::builder().timeout(timeout).build().unwrap(),
            ports: replicas.iter().map(|replica| replica.port).collect(),
            wait_seconds,
            next_number: AtomicUsize::new(0),
            limit: AtomicUsize::new(limit),
            pending: Mutex::default(),
            last_settled: Mutex::default(),
        }
    }

    /// The order's URL at a random replica.
    fn url(&self, order: Order) -> String {
        let port = fastrand::choice(&self.ports).unwrap();
        format!("http://127.0.0.1:{port}/orders/{}", order.id())
    }

    fn take_next_order(&self) -> Option<Order> {
        let advance = |number| {
            if number < self.limit.load(Ordering::SeqCst) {
                Some(number + 1)
            } else {
                None
            }
        };
        let taken = self
            .next_number
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, advance);
        Some(Order {
            number: taken.ok()?,
        })
    }

    async fn place(&self, order: Order) {
        let id = order.id();
        for _ in 0..ATTEMPTS {
            let began = Instant::now();
            let url = format!("{}?wait={}", self.url(order), self.wait_seconds);
            let Reply { status, body } = http::send(self.client.put(url).json(&order.body())).await;

            match status {
                200 if body["status"] == "pending" => {
                    self.pending.lock().insert(order.number);
                    return;
                }
                200 => {
                    assert_eq!(body["status"], order.final_status(), "{id}: {body}");
                    // An answer at the end of the wait is a plain read, which may be ahead of the
                    // journal. Only an earlier answer promises that the order stays settled.
                    if began.elapsed().as_secs_f64() < self.wait_seconds {
                        *self.last_settled.lock() = Some(order);
                    }
                    return;
                }
                NO_ANSWER | 503 => sleep(RETRY_PAUSE).await,
                _ => panic!("{id}: {status} {body}"),
            }
        }
        panic!("{id} is never accepted");
    }

    /// Once a caller has heard that an order is settled, no replica may say anything else of it.
    async fn reread_settled(&self) {
        loop {
            sleep(Duration::from_millis(20)).await;
            let Some(order) = *self.last_settled.lock() else {
                continue;
            };

            let Reply { status, body } = http::send(self.client.get(self.url(order))).await;
            let is_unavailable = matches!(status, NO_ANSWER | 503);
            assert!(
                is_unavailable || body["status"] == order.final_status(),
                "{} was settled, and is now answered with {status} {body}",
                order.id()
            );
        }
    }

    async fn exists(&self, order: Order) -> bool {
        eventually("an order can be read", async || {
            match http::send(self.client.get(self.url(order))).await.status {
                200 => Some(true),
                404 => Some(false),
                _ => None,
            }
        })
        .await
    }
}
