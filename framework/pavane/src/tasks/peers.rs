//! What a service's replicas tell each other, and what they answer when asked how they are.
//!
//! All of it travels over core NATS and may be lost, so each note only hastens what a poll would find.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use pavane_protocol::Timestamp;

use crate::bus::PeerMessage;
use crate::model::vitals::Vitals;
use crate::record::key::{Key, Tag};
use crate::shared::Shared;
use crate::tasks::election::Roster;

use crate::{Error, record, tasks::inquiry};

/// Counting stops here, to keep a look at the vitals cheap.
const MOST_PARKED_COUNTED: usize = 10_000;

use crate::handles::peers::Note;

pub(crate) async fn vitals(shared: &Shared) -> Result<Vitals, Error> {
    let roster = Roster::read(&shared.database).await?;
    let mut session = shared.database.read_session().await?;
    let now = session.now().await?;
    let unsent = session
        .unsent_range()
        .await?
        .map(|rows| rows.start().time());
    let (open, parked) = (Key::all(Tag::Open), Key::all(Tag::Parked));
    let oldest = session.scan(&open, &open.prefix_end(), 1).await?.pop();
    let oldest = oldest
        .map(|open| record::decode(&open.key, &open.value))
        .transpose()?;
    let parked = session
        .scan(&parked, &parked.prefix_end(), MOST_PARKED_COUNTED)
        .await?
        .len();
    drop(session);
    let can_ask =
        !shared.service.is_passive && shared.bus.is_connected() && shared.lifecycle.has_started();
    let consumer = if can_ask {
        shared
            .bus
            .subscribe(&crate::tasks::subscription::of(shared, false))
            .await
            .ok()
    } else {
        None
    };
    let age = |time: Option<Timestamp>| time.map_or(0.0, |time| now.since(time).as_secs_f64());
    let mut stalls = shared.lifecycle.stalls.of_peers();
    stalls.extend(
        shared
            .lifecycle
            .stalls
            .own()
            .into_iter()
            .map(|problem| (shared.membership.replica.clone(), problem)),
    );
    Ok(Vitals {
        replicas: roster
            .replicas
            .into_iter()
            .map(|member| member.id)
            .collect(),
        leader: roster.leader,
        ready: shared.database.verification.is_verified(),
        lag: consumer.map(|consumer| consumer.backlog),
        outbox_age: age(unsent),
        oldest_saga_age: age(oldest),
        parked,
        stalls,
    })
}

pub(crate) async fn listen(shared: Arc<Shared>, mut messages: BoxStream<'static, PeerMessage>) {
    let answering = Arc::new(tokio::sync::Semaphore::new(4));
    while let Some(heard) = messages.next().await {
        let (message, asker) = match heard {
            PeerMessage::Note(note) => (note, None),
            PeerMessage::Question { body, reply_to } => (body, Some(reply_to)),
        };
        if let Some(asker) = asker {
            // Questions past the limit go unanswered, so that they cannot crowd out the service's work.
            let Ok(permit) = answering.clone().try_acquire_owned() else {
                continue;
            };
            let answerer = shared.clone();
            shared.lifecycle.spawn(async move {
                let answer = if message.is_empty() {
                    let vitals = vitals(&answerer)
                        .await
                        .map_err(|_| "its store cannot be reached");
                    serde_json::to_vec(&vitals).unwrap_or_default().into()
                } else {
                    inquiry::answer(&answerer, &message).await
                };
                answerer.bus.answer(asker, answer).await;
                drop(permit);
            });
            continue;
        }
        match record::decode("a note", &message) {
            Ok(Note::Committed { due }) => {
                shared.outbox.wake_local_tasks(None, due);
            }
            Ok(Note::Journalled {
                rows,
                verdicts: sagas,
            }) => shared.durability.watchers.announce(&rows, sagas),
            Ok(Note::RosterChanged) => shared.membership.request_heartbeat(),
            Ok(Note::Renewed {
                replica,
                running_since,
            }) => shared.rivals.hear(replica, running_since),
            Ok(Note::Stalled { replica, problem }) => {
                shared.lifecycle.stalls.hear(replica, problem)
            }
            Err(_) => {}
        }
    }
}
