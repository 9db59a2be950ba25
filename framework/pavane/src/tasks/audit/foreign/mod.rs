//! Audits a subscription to another team's stream, and reads what its consumer may have skipped.
//!
//! The store holds how far each handler has read. While the consumer's acks can be trusted, that
//! position follows them. Otherwise the messages after it are read a second time:
//!
//! - after a start, since the store may be behind the acks;
//! - after the consumer was made again;
//! - while replicas of other builds acknowledge messages that only this build handles.
//!
//! A round saves its progress last. If the auditor dies before that, the next one reads the same
//! messages again, and their inbox records show them to be duplicates.

mod plan;
mod progress;
mod reread;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::plan::{Continuity, Plan};
pub(crate) use self::progress::Progress;
pub(crate) use self::reread::ForeignRereader;
pub(crate) use self::stream::ForeignStream;
use self::stream::Observation;
use super::acks::acknowledged_to;
use super::write_chain::position_has_changed;
use super::{DISTRUST_PERIOD, Notices, ROUND_INTERVAL};
use crate::Error;
use crate::bus::{Retention, StreamState};
use crate::handles::membership::Membership;
use crate::handles::supervisor::Supervisor;

/// Audits one foreign subscription, round after round.
pub(crate) struct ForeignAuditor {
    pub stream: ForeignStream,
    pub rereader: ForeignRereader,
    pub membership: Arc<Membership>,
    pub notices: Notices,
    pub supervisor: Supervisor,
}

impl ForeignAuditor {
    pub async fn run(self) {
        self.supervisor
            .supervise(|| self.audit_until_failure())
            .await;
    }

    async fn audit_until_failure(&self) -> Result<(), Error> {
        let saved = self.stream.stored_progress().await?;
        let distrust = if saved.is_distrusted {
            DISTRUST_PERIOD
        } else {
            Duration::ZERO
        };
        let mut rounds = Rounds {
            auditor: self,
            saved,
            distrusted_until: Instant::now() + distrust,
            is_first: true,
        };
        loop {
            rounds.round().await?;
            self.supervisor.note_progress();
            sleep(ROUND_INTERVAL).await;
        }
    }
}

/// What the auditor remembers between rounds. After any failure it drops all of this, and starts
/// again from what the store holds.
struct Rounds<'a> {
    auditor: &'a ForeignAuditor,
    /// The progress that the store holds.
    saved: Progress,
    distrusted_until: Instant,
    is_first: bool,
}

impl Rounds<'_> {
    async fn round(&mut self) -> Result<(), Error> {
        let stream = &self.auditor.stream;
        let mut seen = stream.observe(&self.saved).await?;
        if seen.stream.retention == Retention::WorkQueue {
            // A work queue deletes what is acknowledged, and keeps the rest for its consumer.
            return Ok(());
        }

        let mut progress = self.saved.clone();
        if self.has_gone_back(&seen).await? {
            self.go_back(&mut progress, &mut seen).await?;
        } else if stream.has_yet_to_reach_start(&seen.stream) {
            return Ok(());
        }

        let readers = stream.readers();
        progress.enrol(
            &readers,
            stream.foreign.id_rule(),
            &seen.consumer,
            &seen.stream,
        );
        if self.auditor.membership.has_mixed_builds() {
            self.distrust_acks();
        }

        let after = progress.read_by_all(&readers);
        let doubts_acks = self.is_first || self.is_distrusting();
        let read_to = match plan::plan(&progress, &seen.stream, &seen.consumer, doubts_acks) {
            Plan::FollowAcks => {
                // No other build is running, so only this build's rule identifies messages from
                // here.
                progress.id_rules = vec![stream.foreign.id_rule()];
                self.follow_acks(&seen, after).await?
            }
            Plan::ReadAgain { to } => {
                self.report_left_unread(after, &seen.stream).await?;
                self.auditor
                    .rereader
                    .read(&progress, &readers, &seen, after, to)
                    .await?;
                to
            }
        };

        progress.advance(&readers, read_to.min(seen.stream.last));
        progress.note_round(seen.stream, &seen.consumer);
        progress.is_distrusted = self.is_distrusting();
        self.save(progress).await?;
        self.is_first = false;
        Ok(())
    }

    fn distrust_acks(&mut self) {
        self.distrusted_until = Instant::now() + DISTRUST_PERIOD;
    }

    fn is_distrusting(&self) -> bool {
        Instant::now() < self.distrusted_until
    }

    /// Whether the stream has lost its tail or been made again, so that it uses sequences twice.
    async fn has_gone_back(&self, seen: &Observation) -> Result<bool, Error> {
        match plan::continuity(&self.saved, &seen.stream) {
            Continuity::Unbroken => Ok(false),
            Continuity::GoneBack => Ok(true),
            Continuity::DependsOnLastMessage => {
                let bus = &self.auditor.stream.bus;
                let stored = bus.get(&seen.subscription.stream, self.saved.last).await?;
                Ok(stored.is_some_and(|stored| stored.time != self.saved.last_time))
            }
        }
    }

    /// Moves the positions back before the first message that is newer than any seen so far. The
    /// consumer would skip such messages, so it is made again.
    async fn go_back(
        &mut self,
        progress: &mut Progress,
        seen: &mut Observation,
    ) -> Result<(), Error> {
        let stream = &self.auditor.stream;
        let intact_to = stream.last_sequence_by(progress.last_time, seen).await?;
        progress.rewind(intact_to);

        // An ack that is still on its way may name a sequence that now holds another message.
        self.distrust_acks();
        stream.replace_consumer(seen).await
    }

    async fn follow_acks(&self, seen: &Observation, known_read_to: u64) -> Result<u64, Error> {
        let Observation {
            subscription,
            stream,
            consumer,
        } = seen;
        let bus = &*self.auditor.stream.bus;
        acknowledged_to(
            bus,
            subscription,
            consumer,
            stream,
            known_read_to,
            stream.last,
        )
        .await
    }

    /// Parks a notice if the service was away for so long that the stream has dropped messages that
    /// the service never saw.
    async fn report_left_unread(&self, read_to: u64, stream: &StreamState) -> Result<(), Error> {
        if !plan::has_dropped_unseen_messages(&self.saved, stream) {
            return Ok(());
        }
        let auditor = self.auditor;
        let now = auditor.membership.store_time();
        let name = auditor.stream.foreign.name();
        let sequences = read_to + 1..=stream.first - 1;
        auditor
            .notices
            .foreign_left_unread(&name, sequences, stream.created, now)
            .await
    }

    async fn save(&mut self, progress: Progress) -> Result<(), Error> {
        if progress == self.saved {
            return Ok(());
        }
        if !self
            .auditor
            .stream
            .replace_progress(&self.saved, &progress)
            .await?
        {
            return Err(position_has_changed());
        }
        self.saved = progress;
        Ok(())
    }
}
