//! What a service stores about a view, apart from the view's own entities.

use std::collections::BTreeSet;

use pavane_protocol::{EventId, Timestamp};
use serde::{Deserialize, Serialize};

use super::RecordKey;
use super::key::{Key, Tag};

/// A view's generations. A rebuild fills a new one beside the live one, and then swaps the two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ViewState {
    /// The generation that readers use.
    pub live: Option<Generation>,
    /// The generation that a rebuild is filling.
    pub building: Option<Generation>,
    /// The numbers of replaced generations, whose data has yet to be deleted.
    pub retired: Vec<u32>,
    /// The highest number that a generation has had.
    pub last_number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub number: u32,
    /// The version of the view's code that fills it.
    pub version: u32,
    /// The stream sequence up to which it has folded events.
    pub position: u64,
    /// The highest sequence that it has ever read, whatever rewinds came after.
    pub highest_sequence: u64,
    /// The latest broker's time of an event that it has ever read.
    pub latest_time: Timestamp,
}

impl ViewState {
    /// `view` is the view's stored name.
    pub fn key(view: &str) -> RecordKey<Self> {
        RecordKey::new(Tag::View, &[view.as_bytes(), b"\x01"])
    }

    /// Begins a new generation. A rebuild that is under way is abandoned.
    pub fn rebuild(&mut self, version: u32) {
        self.last_number += 1;
        let fresh = Generation {
            number: self.last_number,
            version,
            position: 0,
            highest_sequence: 0,
            latest_time: Timestamp::default(),
        };
        if self.live.is_none() {
            self.live = Some(fresh);
        } else if let Some(abandoned) = self.building.replace(fresh) {
            self.retired.push(abandoned.number);
        }
    }

    /// Makes the rebuilt generation the live one.
    pub fn swap(&mut self) {
        if let Some(replaced) = self.live {
            self.retired.push(replaced.number);
        }
        self.live = self.building.take();
    }

    /// Has each generation read the stream again after this sequence.
    pub fn rewind(&mut self, sequence: u64) {
        for generation in self.generations_mut() {
            generation.position = generation.position.min(sequence);
        }
    }

    pub fn generations_mut(&mut self) -> impl Iterator<Item = &mut Generation> {
        self.live.iter_mut().chain(&mut self.building)
    }
}

/// Events that one generation of a view has folded. The stream can hold an event twice.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ViewInbox(pub BTreeSet<EventId>);

impl ViewInbox {
    /// Events that were minted within the same 16 ms share a record.
    pub fn key(view: &str, generation: u32, event: EventId) -> RecordKey<Self> {
        let period = (event.0.as_u128() >> 84).to_be_bytes();
        let rest = [b"m", &period[10..]].concat();
        RecordKey::assume(Key::in_view(view, generation, &rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_rebuild_abandons_the_first_and_a_swap_retires_the_live_generation() {
        let mut state = ViewState::default();
        state.rebuild(1);
        state.rebuild(2);
        state.rebuild(3);
        assert_eq!(state.live.map(|live| live.number), Some(1));
        assert_eq!(state.retired, [2]);

        state.swap();
        assert_eq!(state.live.map(|live| live.version), Some(3));
        assert_eq!(state.building, None);
        assert_eq!(state.retired, [2, 1]);
    }
}
