//! The ways in which the broker loses messages.

use std::time::Duration;

use pavane_protocol::{Name, Timestamp};
use tokio::time::Instant;

use super::{Broker, BrokerState, Follower, MemoryStream};
use crate::bus::{Retention, StoredMessage};
use crate::testing::environment::Environment;

/// How long a lost event must come back for: the outbox's retention, less what the clocks may
/// differ by.
const REPAIRABLE_FOR: Duration = Duration::from_secs(23 * 3600);
/// A lost tail, or a follower's lag, is at most this many messages.
const MAX_TAIL: u64 = 60;
/// Damage hits one of this many of the latest events.
const DAMAGE_REACH: usize = 8;
const MAX_FOLLOWER_LAG: Duration = Duration::from_secs(20);

/// What is promised about an event that the stream has lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::testing) enum Removal {
    /// Its sender publishes it again.
    Repairable,
    /// Nothing is promised. It is too old for a repair, or it is damaged and comes back only if a
    /// service has yet to read it.
    Final,
}

impl Broker {
    /// Restarts, and loses the tail of each of Pavane's streams, or now and then the whole of them.
    ///
    /// Nobody would publish the messages of a foreign stream again, so such a stream loses at most
    /// its consumers.
    pub fn lose_data(&self) {
        let mut state = self.state.lock();
        let loses_everything = self.environment.one_in(5);

        let mut lost = Vec::new();
        for (name, stream) in &mut state.streams {
            if is_foreign(name) {
                if stream.retention == Retention::Limits && self.environment.one_in(2) {
                    stream.consumers.clear();
                }
            } else if loses_everything {
                lost.extend(stream.messages.values().cloned());
            } else {
                lost.extend(stream.lose_tail(&self.environment));
            }
        }
        if loses_everything {
            state.streams.retain(|name, _| is_foreign(name));
        }

        state.record_losses(lost, self.now());
        self.restart(&mut state);
    }

    /// Drops the oldest events or all of them, as an operator can.
    pub fn purge(&self) {
        let mut state = self.state.lock();
        let Ok(stream) = state.stream(Self::EVENTS) else {
            return;
        };

        let spared = if self.environment.one_in(2) {
            0
        } else {
            self.environment.below(stream.last.min(MAX_TAIL))
        };
        let kept = stream.messages.split_off(&(stream.last + 1 - spared));
        let lost = std::mem::replace(&mut stream.messages, kept);

        state.record_losses(lost.into_values(), self.now());
        self.published.notify_waiters();
    }

    /// Restarts, and can no longer deliver one of the latest events.
    pub fn damage(&self) {
        let mut state = self.state.lock();
        let Ok(stream) = state.stream(Self::EVENTS) else {
            return;
        };
        let latest = stream.messages.values().rev().take(DAMAGE_REACH);
        let Some(victim) = self.environment.pick(latest).cloned() else {
            return;
        };

        stream.damaged.insert(victim.sequence);
        if let Ok(event) = victim.event() {
            state.removed.insert(event.id, Removal::Final);
        }
        self.restart(&mut state);
    }

    /// Gives each stream a follower that stays behind for a while.
    pub fn hold_back_followers(&self) {
        for stream in self.state.lock().streams.values_mut() {
            stream.follower = Some(Follower {
                last: stream.last - stream.random_tail_length(&self.environment),
                catches_up: Instant::now() + self.environment.up_to(MAX_FOLLOWER_LAG),
            });
        }
    }

    /// Drops the events that are past the stream's retention.
    pub fn expire(&self, stopped_services: &[Name]) {
        let now = self.now();
        let state = &mut *self.state.lock();
        let Some(max_age) = state.max_age else {
            return;
        };
        let Ok(stream) = state.stream(Self::EVENTS) else {
            return;
        };

        stream.sequences_by_id.clear();
        let expired: Vec<StoredMessage> = stream
            .messages
            .extract_if(.., |_, stored| now.since(stored.time) > max_age)
            .map(|(_, stored)| stored)
            .collect();
        state.record_losses(expired, now);

        // A stopped service has repaired nothing, and will not publish an event again that would
        // have expired by now.
        for event in &state.history {
            if stopped_services.contains(&event.source) && now.since(event.time) > max_age {
                state.removed.insert(event.id, Removal::Final);
            }
        }
    }

    fn restart(&self, state: &mut BrokerState) {
        state.restarts += 1;
        self.published.notify_waiters();
    }
}

impl BrokerState {
    fn record_losses(&mut self, lost: impl IntoIterator<Item = StoredMessage>, now: Timestamp) {
        for stored in lost {
            let Ok(event) = stored.event() else {
                continue;
            };
            let removal = if now.since(event.time) < REPAIRABLE_FOR {
                Removal::Repairable
            } else {
                Removal::Final
            };
            self.removed.insert(event.id, removal);
        }
    }
}

impl MemoryStream {
    fn random_tail_length(&self, environment: &Environment) -> u64 {
        environment.below(self.last.min(MAX_TAIL) + 1)
    }

    /// Drops the latest messages and returns them. Their sequences will be used again.
    fn lose_tail(&mut self, environment: &Environment) -> Vec<StoredMessage> {
        let last = self.last - self.random_tail_length(environment);
        self.last = last;
        self.damaged.retain(|&sequence| sequence <= last);
        self.sequences_by_id.retain(|_, sequence| *sequence <= last);
        for consumer in self.consumers.values_mut() {
            consumer.forget_after(last);
        }

        let lost = self.messages.split_off(&(last + 1));
        lost.into_values().collect()
    }
}

fn is_foreign(stream: &str) -> bool {
    stream != Broker::EVENTS && !stream.starts_with("journal-")
}
