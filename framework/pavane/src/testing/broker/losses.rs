//! The ways in which the broker loses messages.

use std::time::Duration;

use pavane_protocol::{Name, Timestamp};
use tokio::time::Instant;

use super::{Broker, Follower, Log, State};
use crate::bus::{Retention, StoredMessage};
use crate::testing::world::World;

/// The outbox retention, less what the clocks may differ by.
const REPAIRABLE_FOR: Duration = Duration::from_secs(23 * 3600);
/// A loss reaches back by up to this many messages.
const TAIL: u64 = 60;

/// What is promised of an event that the stream has lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Removal {
    /// Its sender puts it back.
    Repairable,
    /// It is too old for that, or it is damaged and comes back only if a service has yet to read it.
    Final,
}

impl State {
    fn note_lost(&mut self, lost: impl IntoIterator<Item = StoredMessage>, now: Timestamp) {
        for event in lost.into_iter().filter_map(|stored| stored.event().ok()) {
            let removal = if now.since(event.time) < REPAIRABLE_FOR {
                Removal::Repairable
            } else {
                Removal::Final
            };
            self.removed.insert(event.id, removal);
        }
    }
}

impl Log {
    /// Consumers keep their places, and so skip the messages that come to have the same sequences.
    fn lose_tail(&mut self, world: &World) -> Vec<StoredMessage> {
        self.last -= world.below(self.last.min(TAIL) + 1);
        self.damaged.split_off(&(self.last + 1));
        self.ids.retain(|_, sequence| *sequence <= self.last);
        for consumer in self.consumers.values_mut() {
            consumer.scanned = consumer.scanned.min(self.last);
            consumer.pending.split_off(&(self.last + 1));
        }
        self.messages
            .split_off(&(self.last + 1))
            .into_values()
            .collect()
    }
}

fn is_foreign(stream: &str) -> bool {
    stream != Broker::EVENTS && !stream.starts_with("journal-")
}

impl Broker {
    /// Restarts, and loses the tail of each of Pavane's streams, or now and then all of it. Nobody would put back the
    /// messages of a foreign stream, so that loses only its consumers.
    pub fn lose_data(&self) {
        let mut state = self.state.lock();
        let is_wiped = self.world.one_in(5);
        let mut lost = Vec::new();
        state.streams.retain(|name, log| {
            if is_foreign(name) {
                if log.retention == Retention::Limits && self.world.one_in(2) {
                    log.consumers.clear();
                }
                return true;
            }
            lost.extend(if is_wiped {
                log.messages.values().cloned().collect()
            } else {
                log.lose_tail(&self.world)
            });
            !is_wiped
        });
        state.note_lost(lost, self.now());
        self.restart(&mut state);
    }

    /// Drops the oldest events or all of them, as an operator can.
    pub fn purge(&self) {
        let mut state = self.state.lock();
        let Ok(log) = state.stream(Self::EVENTS) else {
            return;
        };
        let spared = if self.world.one_in(2) {
            0
        } else {
            self.world.below(log.last.min(TAIL))
        };
        let kept = log.messages.split_off(&(log.last + 1 - spared));
        let lost = std::mem::replace(&mut log.messages, kept);
        state.note_lost(lost.into_values(), self.now());
        self.published.notify_waiters();
    }

    /// Restarts, and can no longer deliver one of the latest events.
    pub fn damage(&self) {
        let mut state = self.state.lock();
        let Ok(log) = state.stream(Self::EVENTS) else {
            return;
        };
        let Some(stored) = self
            .world
            .pick(log.messages.values().rev().take(8))
            .cloned()
        else {
            return;
        };
        log.damaged.insert(stored.sequence);
        if let Ok(event) = stored.event() {
            state.removed.insert(event.id, Removal::Final);
        }
        self.restart(&mut state);
    }

    /// Gives each stream a copy that stays behind for a while.
    pub fn hold_back_followers(&self) {
        for log in self.state.lock().streams.values_mut() {
            let last = log.last - self.world.below(log.last.min(TAIL) + 1);
            let catches_up = Instant::now() + self.world.up_to(Duration::from_secs(20));
            log.follower = Some(Follower { last, catches_up });
        }
    }

    /// Drops the events that are past the stream's retention. Nor will the services that are `down` put such back.
    pub fn expire(&self, down: &[Name]) {
        let now = self.now();
        let mut state = self.state.lock();
        let (Some(max_age), Ok(log)) = (state.max_age, state.stream(Self::EVENTS)) else {
            return;
        };
        log.ids.clear();
        let expired = log
            .messages
            .extract_if(.., |_, stored| now.since(stored.time) > max_age);
        let expired = Vec::from_iter(expired.map(|(_, stored)| stored));
        state.note_lost(expired, now);
        let State {
            history, removed, ..
        } = &mut *state;
        for event in history
            .iter()
            .filter(|event| down.contains(&event.source) && now.since(event.time) > max_age)
        {
            removed.insert(event.id, Removal::Final);
        }
    }

    fn restart(&self, state: &mut State) {
        state.life += 1;
        self.published.notify_waiters();
    }
}
