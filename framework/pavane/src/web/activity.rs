//! Tracks what one connection is doing, in HTTP/1 and HTTP/2 alike, so that the server can tell
//! when to close it.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// No whole request head has arrived yet.
    New,
    /// A request is being read or handled, or its response is still being produced.
    Handling,
    /// A large response waits for the client to take it.
    Sending,
    /// Every request so far has been answered.
    Idle,
}

#[derive(Default)]
struct Counts {
    has_had_request: bool,
    requests: usize,
    unsent_responses: usize,
}

/// What one connection is doing.
#[derive(Default)]
pub(super) struct Activity {
    counts: watch::Sender<Counts>,
}

/// Keeps its connection in [`State::Handling`] until it is dropped.
pub(super) struct InProgress {
    counts: watch::Sender<Counts>,
}

/// Keeps its connection in [`State::Sending`] until it is dropped.
pub(super) struct Unsent {
    counts: watch::Sender<Counts>,
}

impl Counts {
    fn state(&self) -> State {
        if self.requests > 0 {
            State::Handling
        } else if self.unsent_responses > 0 {
            State::Sending
        } else if self.has_had_request {
            State::Idle
        } else {
            State::New
        }
    }
}

impl Activity {
    pub fn begin_request(&self) -> InProgress {
        self.counts.send_modify(|counts| {
            counts.has_had_request = true;
            counts.requests += 1;
        });
        InProgress {
            counts: self.counts.clone(),
        }
    }

    /// Waits until the head of the connection's first request has arrived.
    pub async fn first_request(&self) {
        let mut changes = self.counts.subscribe();
        let _ = changes.wait_for(|counts| counts.has_had_request).await;
    }

    /// Waits until the timer for the connection's state runs out. Each time that the connection
    /// does something, the timer is dropped and a new one is started.
    pub async fn until_timeout<F: Future<Output = ()>>(&self, timer: impl Fn(State) -> F) {
        let mut changes = self.counts.subscribe();
        loop {
            let state = changes.borrow_and_update().state();
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = timer(state) => return,
            }
        }
    }
}

impl InProgress {
    pub fn begin_sending(&self) -> Unsent {
        self.counts
            .send_modify(|counts| counts.unsent_responses += 1);
        Unsent {
            counts: self.counts.clone(),
        }
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        self.counts.send_modify(|counts| counts.requests -= 1);
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.counts
            .send_modify(|counts| counts.unsent_responses -= 1);
    }
}
