//! What one connection is doing, in HTTP/1 and HTTP/2 alike.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// No whole request head has arrived yet.
    New,
    /// A request is being read or handled, or its answer is still being produced.
    Handling,
    /// A large answer waits for the client to take it.
    Sending,
    Idle,
}

#[derive(Default)]
struct Counts {
    has_had_request: bool,
    requests: usize,
    unsent_answers: usize,
}

#[derive(Clone, Default)]
pub(super) struct Activity(watch::Sender<Counts>);

/// Keeps its connection in [`State::Handling`].
pub(super) struct InProgress(Activity);

/// Keeps its connection in [`State::Sending`].
pub(super) struct Unsent(Activity);

impl Counts {
    fn state(&self) -> State {
        if self.requests > 0 {
            State::Handling
        } else if self.unsent_answers > 0 {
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
        self.0.send_modify(|counts| {
            counts.has_had_request = true;
            counts.requests += 1;
        });
        InProgress(self.clone())
    }

    pub async fn first_request(&self) {
        let _ = self
            .0
            .subscribe()
            .wait_for(|counts| counts.has_had_request)
            .await;
    }

    /// Waits for `limit` to return, and starts it anew each time that the connection does something.
    pub async fn until<F: Future<Output = ()>>(&self, limit: impl Fn(State) -> F) {
        let mut changes = self.0.subscribe();
        loop {
            let state = changes.borrow_and_update().state();
            tokio::select! { biased;
                _ = changes.changed() => {}
                () = limit(state) => return,
            }
        }
    }
}

impl InProgress {
    pub fn begin_sending(&self) -> Unsent {
        self.0.0.send_modify(|counts| counts.unsent_answers += 1);
        Unsent(self.0.clone())
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        self.0.0.send_modify(|counts| counts.requests -= 1);
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.0.send_modify(|counts| counts.unsent_answers -= 1);
    }
}
