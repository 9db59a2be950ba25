//! Reads frames from the journal, and puts them back together into entries.

use std::collections::VecDeque;

use pavane_protocol::Timestamp;

use super::frame::{self, Entry, Frame};
use crate::bus::{Bus, Feed, Start, StoredMessage, Stream, StreamState};
use crate::{Error, ErrorKind};

/// The last frame of the journal that can be read, with its place in the stream.
pub(super) struct LastFrame {
    pub sequence: u64,
    pub time: Timestamp,
    pub frame: Frame,
}

impl LastFrame {
    /// Gives `None` if the journal holds no frame that can be read.
    pub async fn find(bus: &dyn Bus, journal: &StreamState) -> Result<Option<Self>, Error> {
        if journal.messages == 0 {
            return Ok(None);
        }
        if let Some(stored) = bus.get(&Stream::Journal, journal.last).await?
            && let Some(last) = Self::read(&stored)?
        {
            return Ok(Some(last));
        }

        // The last message is missing or damaged, so the whole journal has to be searched.
        let mut feed = bus.read(&Stream::Journal, Start::Sequence(1), &[]).await?;
        let mut last = None;
        while !feed.is_at_end() {
            for stored in feed.next(true).await? {
                if let Some(later) = Self::read(&stored)? {
                    last = Some(later);
                }
            }
        }
        Ok(last)
    }

    fn read(stored: &StoredMessage) -> Result<Option<Self>, Error> {
        let frame = Frame::read(&stored.message().body)?;
        Ok(frame.map(|frame| Self {
            sequence: stored.sequence,
            time: stored.time,
            frame,
        }))
    }
}

/// The frame at a stream sequence, unless it is missing or damaged.
pub(super) async fn frame_at(bus: &dyn Bus, sequence: u64) -> Result<Option<Frame>, Error> {
    if sequence == 0 {
        return Ok(None);
    }
    match bus.get(&Stream::Journal, sequence).await? {
        Some(stored) => Frame::read(&stored.message().body),
        None => Ok(None),
    }
}

/// A stretch of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    /// The first stream sequence.
    pub first: u64,
    /// The last stream sequence.
    pub last: u64,
    /// The count that the first frame has to follow. With `None`, any frame may come first.
    pub after_count: Option<u64>,
}

/// What a reader finds next.
pub(super) enum Item {
    Entry {
        /// The stream sequence of its last frame.
        sequence: u64,
        entry: Entry,
    },
    /// Frames are missing or damaged here.
    Gap,
}

/// Reads the entries of a [`Span`].
pub(super) struct Reader {
    feed: Box<dyn Feed>,
    assembler: Assembler,
    /// The sequence of the latest message that has been fetched.
    fetched: u64,
    last: u64,
}

impl Reader {
    pub async fn open(bus: &dyn Bus, span: Span) -> Result<Self, Error> {
        let start = Start::Sequence(span.first);
        Ok(Self {
            feed: bus.read(&Stream::Journal, start, &[]).await?,
            assembler: Assembler {
                count: span.after_count,
                ..Assembler::default()
            },
            fetched: span.first.saturating_sub(1),
            last: span.last,
        })
    }

    /// How far it has got, as a stream sequence.
    pub fn fetched(&self) -> u64 {
        self.fetched
    }

    /// Gives `None` at the end of the span.
    pub async fn next(&mut self) -> Result<Option<Item>, Error> {
        while self.assembler.items.is_empty() && self.fetched < self.last {
            if self.feed.is_at_end() {
                let problem = "the journal shrank while it was read";
                return Err(Error::new(ErrorKind::BrokerUnavailable, problem));
            }
            self.fetch().await?;
        }
        Ok(self.assembler.items.pop_front())
    }

    async fn fetch(&mut self) -> Result<(), Error> {
        for stored in self.feed.next(true).await? {
            self.fetched = stored.sequence;
            if let Some(frame) = Frame::read(&stored.message().body)?
                && stored.sequence <= self.last
            {
                self.assembler.add(stored.sequence, frame)?;
            }
        }
        Ok(())
    }
}

/// Turns frames into items.
#[derive(Default)]
pub(super) struct Assembler {
    /// The count of the latest frame. With `None`, any frame may come next.
    count: Option<u64>,
    /// What has come of the entry that is not yet complete.
    parts: Option<Vec<u8>>,
    items: VecDeque<Item>,
}

impl Assembler {
    pub fn add(&mut self, sequence: u64, frame: Frame) -> Result<(), Error> {
        if let Some(previous) = self.count {
            if frame.count <= previous {
                return Ok(());
            }
            if frame.count > previous.saturating_add(1) {
                self.parts = None;
                self.items.push_back(Item::Gap);
            }
        }
        self.count = Some(frame.count);

        // An entry whose writer died midway is never finished, and is dropped here. That is no gap,
        // since its rows come again.
        if frame.is_first {
            self.parts = Some(Vec::new());
        }
        let Some(mut parts) = self.parts.take() else {
            return Ok(());
        };
        parts.extend_from_slice(&frame.part);
        if !frame.is_last {
            self.parts = Some(parts);
            return Ok(());
        }

        let item = match frame::decode(&parts)? {
            Some(entry) => Item::Entry { sequence, entry },
            None => Item::Gap,
        };
        self.items.push_back(item);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tasks::journal::Identity;

    /// The three frames of one entry, which follow the frame with this count.
    fn three_frames(after_count: u64) -> Vec<Frame> {
        let writer = Identity {
            count: after_count,
            ..Identity::default()
        };
        let entry = Entry::Records(vec![7; 250].into());
        let bodies = frame::split(&writer, &entry, 612);
        assert_eq!(bodies.len(), 3);
        let frames = bodies
            .iter()
            .map(|body| Frame::read(body).unwrap().unwrap());
        frames.collect()
    }

    fn assemble(frames: impl IntoIterator<Item = Frame>) -> Vec<String> {
        let mut assembler = Assembler::default();
        for frame in frames {
            assembler.add(frame.count, frame).unwrap();
        }
        let describe = |item: &Item| match item {
            Item::Entry { sequence, .. } => format!("entry at {sequence}"),
            Item::Gap => "gap".into(),
        };
        assembler.items.iter().map(describe).collect()
    }

    #[test]
    fn a_missing_frame_is_a_gap() {
        let mut frames = three_frames(0);
        frames.remove(1);
        frames.extend(three_frames(3));
        assert_eq!(assemble(frames), ["gap", "entry at 6"]);
    }

    #[test]
    fn an_entry_that_was_never_finished_is_no_gap() {
        let mut frames = three_frames(0);
        frames.pop();
        frames.extend(three_frames(2));
        assert_eq!(assemble(frames), ["entry at 5"]);
    }

    #[test]
    fn frames_that_come_again_are_skipped() {
        let mut frames = three_frames(0);
        frames.extend(three_frames(0));
        assert_eq!(assemble(frames), ["entry at 3"]);
    }
}
