//! Tells operators of events that may be lost for good, by parking a dead letter that says so.
//!
//! Each notice has a *cause*, a text from which its id is derived. So it is parked only once,
//! however many rounds find it. Stores hold those ids, so the form of each cause is frozen.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use pavane_protocol::{EventId, Timestamp, Version};

use crate::Error;
use crate::bus::Message;
use crate::definition::ServiceDefinition;
use crate::handles::turns::Turns;
use crate::record::DeadLetter;
use crate::turn::Input;

/// Parks a notice where the service may have missed events that nobody is sure to publish again.
pub(crate) struct Notices {
    pub service: Arc<ServiceDefinition>,
    pub turns: Arc<Turns>,
}

impl Notices {
    /// These sequences left the head of the event stream unread. `stream_created` tells them from
    /// the same sequences in a stream that is made again.
    pub(super) async fn left_unread(
        &self,
        sequences: RangeInclusive<u64>,
        stream_created: Timestamp,
        now: Timestamp,
    ) -> Result<(), Error> {
        let (from, to) = sequences.into_inner();
        let cause = format!("left {from} {stream_created}");
        let text = format!(
            "events {from} to {to} left the stream before this service had read that far. After a \
             purge, their senders publish again those of the last PAVANE_OUTBOX_RETENTION. Any \
             others that it needed are lost"
        );
        self.park(&cause, text, now).await
    }

    /// As [`Self::left_unread`], for a foreign stream.
    pub(super) async fn foreign_left_unread(
        &self,
        subscription: &str,
        sequences: RangeInclusive<u64>,
        stream_created: Timestamp,
        now: Timestamp,
    ) -> Result<(), Error> {
        let (from, to) = sequences.into_inner();
        let cause = format!("left {subscription} {from} {stream_created}");
        let text = format!(
            "messages {from} to {to} left the stream of `{subscription}` before this service had \
             read that far, and any that it needed are lost"
        );
        self.park(&cause, text, now).await
    }

    /// The stream has lost unread events from between these times, which no outbox still holds.
    pub(super) async fn beyond_repair(
        &self,
        from: Timestamp,
        to: Timestamp,
        now: Timestamp,
    ) -> Result<(), Error> {
        let cause = format!("wiped {from}");
        let text = format!(
            "NATS lost data while this service had read only up to {from}. Events from then until \
             {to} were too old for their senders' outboxes, and any that it needed are lost"
        );
        self.park(&cause, text, now).await
    }

    /// The stream cannot deliver these sequences, and no outbox still holds their events. `before`
    /// is the time of the message that follows them.
    pub(super) async fn damaged_messages(
        &self,
        sequences: &RangeInclusive<u64>,
        before: Timestamp,
        now: Timestamp,
    ) -> Result<(), Error> {
        let (from, to) = sequences.clone().into_inner();
        let cause = format!("damaged {from} {before}");
        let text = format!(
            "events {from} to {to}, from before {before}, are damaged or deleted, and this service \
             had not read them. They are too old for their senders' outboxes, and any that it \
             needed are lost"
        );
        self.park(&cause, text, now).await
    }

    /// A repair needs this outbox row, and cannot decode it.
    pub(super) async fn damaged_row(&self, row: Version, now: Timestamp) -> Result<(), Error> {
        let cause = format!("row {}", row.0);
        let text = format!(
            "NATS may have lost the events that this service published at {}, and they cannot be \
             put back, because row {} of its log is damaged",
            row.time(),
            row.0
        );
        self.park(&cause, text, now).await
    }

    async fn park(&self, cause: &str, text: String, now: Timestamp) -> Result<(), Error> {
        if self.service.is_passive {
            // A passive service has no turns, and so nowhere to park anything.
            tracing::error!(service = %self.service.name, "{text}");
            return Ok(());
        }
        let id = EventId::derived("missed", cause.as_bytes());
        let no_message = Message::plain(String::new(), "", Bytes::new());
        let notice = Input::dead_letter(id, DeadLetter::unreadable(&no_message, now), text);
        self.turns.apply_all_durably(vec![notice]).await
    }
}
