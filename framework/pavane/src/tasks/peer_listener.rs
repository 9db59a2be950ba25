//! Hears the notes of the service's other replicas, and takes the questions that anyone asks.

use std::sync::Arc;

use async_nats::Subject;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::Semaphore;

use super::election::Rivals;
use super::inquiry::Inquiries;
use crate::bus::{Bus, PeerMessage};
use crate::handles::durability::Durability;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::outbox::Outbox;
use crate::handles::peers::Note;
use crate::record;

/// Further questions go unanswered, so that they cannot crowd out the service's work.
const MAX_OPEN_QUESTIONS: usize = 4;

pub(crate) struct PeerListener {
    pub bus: Arc<dyn Bus>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub outbox: Arc<Outbox>,
    pub durability: Arc<Durability>,
    pub rivals: Arc<Rivals>,
    pub inquiries: Arc<Inquiries>,
}

impl PeerListener {
    pub async fn run(self, mut messages: BoxStream<'static, PeerMessage>) {
        let open_questions = Arc::new(Semaphore::new(MAX_OPEN_QUESTIONS));
        while let Some(message) = messages.next().await {
            match message {
                PeerMessage::Question { body, reply_to } => {
                    self.answer(body, reply_to, &open_questions)
                }
                PeerMessage::Note(bytes) => {
                    // A note that cannot be read is from a newer release.
                    if let Ok(note) = record::decode("a note", &bytes) {
                        self.pass_on(note);
                    }
                }
            }
        }
    }

    fn answer(&self, question: Bytes, reply_to: Subject, open_questions: &Arc<Semaphore>) {
        let Ok(permit) = open_questions.clone().try_acquire_owned() else {
            return;
        };
        let bus = self.bus.clone();
        let inquiries = self.inquiries.clone();
        self.lifecycle.spawn(async move {
            let answer = inquiries.answer(&question).await;
            bus.answer(reply_to, answer).await;
            drop(permit);
        });
    }

    fn pass_on(&self, note: Note) {
        match note {
            Note::Committed { due } => self.outbox.wake_local_tasks(None, due),
            Note::Journalled { rows, verdicts } => {
                self.durability.watchers.announce(&rows, verdicts)
            }
            Note::RosterChanged => self.membership.request_heartbeat(),
            Note::Renewed {
                replica,
                running_since,
            } => self.rivals.hear(replica, running_since),
            Note::Stalled { replica, problem } => {
                self.lifecycle.stalls.note_peer_stall(replica, problem)
            }
        }
    }
}
