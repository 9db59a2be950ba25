//! Wakes the scheduler when a record becomes due before it would next look.

use parking_lot::Mutex;
use pavane_protocol::Timestamp;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Timers {
    /// When the scheduler will next look. It is `None` while the scheduler is reading the store, so
    /// that no commit slips past the read.
    next_look: Mutex<Option<Timestamp>>,
    wake: Notify,
}

impl Timers {
    /// A commit has written a record that is due at this time.
    pub fn note_due(&self, due: Timestamp) {
        let next_look = *self.next_look.lock();
        if next_look.is_none_or(|next_look| due < next_look) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.wake.notify_one();
    }

    pub fn set_next_look(&self, time: Option<Timestamp>) {
        *self.next_look.lock() = time;
    }

    pub async fn until_woken(&self) {
        self.wake.notified().await;
    }
}
