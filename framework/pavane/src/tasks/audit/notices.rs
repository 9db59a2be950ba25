//! Parks a notice where a service may have missed events, and nobody can be relied on to put them back.

use std::ops::RangeInclusive;

use pavane_protocol::{EventId, Timestamp, Version};

use crate::bus::Message;

use crate::Error;
use crate::record::DeadLetter;
use crate::shared::Shared;
use crate::turn::Input;

/// `known_at` tells these sequences from the same ones in a stream that is made again.
pub(super) async fn left_unread(
    shared: &Shared,
    sequences: RangeInclusive<u64>,
    known_at: Timestamp,
    now: Timestamp,
) -> Result<(), Error> {
    let (from, to) = sequences.into_inner();
    let text = format!(
        "events {from} to {to} left the stream before this service had read that far. After a purge, their senders \
         publish again those of the last PAVANE_OUTBOX_RETENTION. Any others that it needed are lost"
    );
    park(shared, &format!("left {from} {known_at}"), text, now).await
}

pub(super) async fn beyond_repair(
    shared: &Shared,
    from: Timestamp,
    to: Timestamp,
    now: Timestamp,
) -> Result<(), Error> {
    let text = format!(
        "NATS lost data while this service had read only up to {from}. Events from then until {to} were too old for \
         their senders' outboxes, and any that it needed are lost"
    );
    park(shared, &format!("wiped {from}"), text, now).await
}

/// `before` is the time of the message that follows them.
pub(super) async fn damaged(
    shared: &Shared,
    sequences: &RangeInclusive<u64>,
    before: Timestamp,
    now: Timestamp,
) -> Result<(), Error> {
    let text = format!(
        "events {} to {}, from before {before}, are damaged or deleted, and this service had not read them. They are \
         too old for their senders' outboxes, and any that it needed are lost",
        sequences.start(),
        sequences.end()
    );
    park(
        shared,
        &format!("damaged {} {before}", sequences.start()),
        text,
        now,
    )
    .await
}

pub(super) async fn damaged_row(shared: &Shared, id: Version, now: Timestamp) -> Result<(), Error> {
    let written = Timestamp::from_micros(id.0.cast_signed());
    let text = format!(
        "NATS may have lost the events that this service published at {written}, and they cannot be put back, because \
         row {} of its log is damaged",
        id.0
    );
    park(shared, &format!("row {}", id.0), text, now).await
}

pub(super) async fn foreign_left_unread(
    shared: &Shared,
    subscription: &str,
    sequences: RangeInclusive<u64>,
    known_at: Timestamp,
    now: Timestamp,
) -> Result<(), Error> {
    let (from, to) = sequences.into_inner();
    let text = format!(
        "messages {from} to {to} left the stream of `{subscription}` before this service had read that far, and any \
         that it needed are lost"
    );
    park(
        shared,
        &format!("left {subscription} {from} {known_at}"),
        text,
        now,
    )
    .await
}

/// A notice is parked once for each `cause`, however many rounds find it.
async fn park(shared: &Shared, cause: &str, text: String, now: Timestamp) -> Result<(), Error> {
    if shared.service.is_passive {
        // It has no turns, and so nowhere to park anything.
        tracing::error!(service = %shared.service.name, "{text}");
        return Ok(());
    }
    let id = EventId::derived("missed", cause.as_bytes());
    let held = DeadLetter::unreadable(&Message::plain(String::new(), "", Default::default()), now);
    shared
        .turns
        .apply_all_durably(vec![Input::dead_letter(id, held, text)])
        .await
}
