//! Compares the store with its journal, and brings whichever is behind up to the other.

use pavane_protocol::Timestamp;

use super::frame::{Entry, Frame};
use super::succession::{self, Last, Relation};
use super::{Identity, Journal, restore, survey};
use crate::Error;
use crate::ErrorKind;
use crate::bus::{Start, StoredMessage, Stream, StreamState};
use crate::handles::consent::Code;
use crate::shared::Shared;
use crate::store::WENT_BACK;
use crate::tasks::election::Intent;
use crate::turn::records::Records;

async fn last_frame(shared: &Shared, state: &StreamState) -> Result<Option<Last>, Error> {
    let read = |stored: StoredMessage| {
        let frame = Frame::read(&stored.message().body)?;
        Ok::<_, Error>(frame.map(|frame| Last {
            sequence: stored.sequence,
            time: stored.time,
            frame,
        }))
    };
    if state.messages == 0 {
        return Ok(None);
    }
    if let Some(stored) = shared.bus.get(&Stream::Journal, state.last).await?
        && let Some(last) = read(stored)?
    {
        return Ok(Some(last));
    }
    // The journal ends in a hole.
    let mut feed = shared
        .bus
        .read(&Stream::Journal, Start::Sequence(1), &[])
        .await?;
    let mut last = None;
    while !feed.is_at_end() {
        for stored in feed.next(true).await? {
            last = read(stored)?.or(last);
        }
    }
    Ok(last)
}

async fn frame_at(shared: &Shared, sequence: u64) -> Result<Option<Frame>, Error> {
    let stored = if sequence == 0 {
        None
    } else {
        shared.bus.get(&Stream::Journal, sequence).await?
    };
    Ok(stored
        .map(|stored| Frame::read(&stored.message().body))
        .transpose()?
        .flatten())
}

/// Returns a journal that can be appended to, once the store holds all that the journal does.
pub(crate) async fn open(shared: &Shared) -> Result<Journal, Error> {
    shared.bus.prepare(&Stream::Journal).await?;
    let (saved, epoch, now) = {
        let mut session = shared.database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(vec![Identity::key()]).await?;
        (
            records.get::<Identity>(&Identity::key())?,
            records.epoch,
            records.now,
        )
    };
    if epoch == Some(WENT_BACK) {
        shared.heartbeat.send(Intent::SetVerified(None)).await?;
        return Err(Error::new(ErrorKind::StoreUnverified, "it has gone back"));
    }
    let is_empty = saved.is_none();
    let identity = saved.unwrap_or_else(|| {
        let mut identity = Identity {
            owner: Identity::owner_of(shared),
            is_whole: shared.service.config.journal,
            ..Identity::default()
        };
        identity.renew(shared, now, Vec::new());
        identity
    });
    identity.check_owner(shared)?;
    let state = shared.bus.state(&Stream::Journal).await?;
    let mut comparison = Comparison {
        shared,
        identity,
        is_empty,
        state: &state,
        now,
        epoch,
    };
    let is_sound = match last_frame(shared, &state).await? {
        Some(last) => comparison.run(&last).await?,
        None => false,
    };
    let mut identity = comparison.identity;
    let is_sound = is_sound && identity.is_whole == shared.service.config.journal;
    identity.sequence = state.last;
    identity.is_whole = shared.service.config.journal;
    identity.snapshot = identity.snapshot.filter(|_| is_sound);

    let mut journal = Journal {
        identity,
        epoch,
        sent: Vec::new(),
        snapshot: None,
        has_grown: true,
        no_snapshot_before: now,
        bytes_to_check: 0,
    };
    shared.sent_marks.save_position(journal.position()).await?;
    journal.make_room(shared, &state).await?;
    if !is_sound {
        if !is_empty {
            tracing::warn!(service = %shared.service.name, "the journal cannot rebuild the store as it stands, so a snapshot is being taken");
        }
        journal.begin_snapshot(shared).await?;
        // A new store's first snapshot is empty, so a recovery can start from nothing and go row by row.
        let mut session = shared.database.store.session().await?;
        while is_empty && journal.is_snapshotting() {
            journal
                .continue_snapshot(shared, &mut *session, None)
                .await?;
        }
    } else if shared.database.verification.epoch() != epoch {
        // After this, neither a store that was replaced nor an append that is still on its way can add to the journal.
        journal.append(shared, &Entry::Ids(Vec::new())).await?;
        shared.sent_marks.save_position(journal.position()).await?;
    }
    Ok(journal)
}

struct Comparison<'a> {
    shared: &'a Shared,
    identity: Identity,
    is_empty: bool,
    state: &'a StreamState,
    now: Timestamp,
    /// The store's epoch when `identity` was read.
    epoch: Option<i64>,
}

impl Comparison<'_> {
    /// Brings the store and its identity up to the last frame. Tells whether the journal could then rebuild the store.
    async fn run(&mut self, last: &Last) -> Result<bool, Error> {
        let (shared, state) = (self.shared, self.state);
        let at_position = frame_at(shared, self.identity.sequence).await?;
        let stands = at_position.is_some_and(|frame| {
            frame.count == self.identity.count && self.identity.lineage().contains(&frame.store)
        });
        let saved = (!self.is_empty).then_some(&self.identity);
        let relation = succession::relation(saved, &last.frame, stands);
        let own = saved.map(|saved| (saved.store, saved.count));
        let code = Code::new(
            shared,
            &(
                own,
                last.frame.store,
                last.frame.count,
                shared.database.store.location().address,
            ),
        );
        let has_snapshot = self
            .identity
            .snapshot
            .is_some_and(|(start, _)| start >= state.first)
            && state.holes() == 0;

        if relation == Relation::Unrelated {
            self.take_back(last, code).await?;
            return Ok(false);
        }
        if relation == Relation::Own && last.frame.count <= self.identity.count {
            return Ok(has_snapshot
                && last.frame.count == self.identity.count
                && last.sequence == state.last);
        }
        let from = if stands {
            self.identity.sequence + 1
        } else {
            state.first
        };
        let survey = survey::survey(shared, &self.identity, from, last.sequence).await?;
        // What was surveyed across a failover is true of neither database.
        restore::check_epoch(
            shared,
            Some(
                shared
                    .database
                    .store
                    .session()
                    .await?
                    .load_unlocked(&[])
                    .await?
                    .epoch,
            ),
            self.epoch,
        )?;
        let mut is_sound = has_snapshot && survey.is_contiguous;
        if survey.is_outdated || relation != Relation::Own {
            shared.heartbeat.send(Intent::SetVerified(None)).await?;
            let is_exact = survey.problem().is_none();
            let redo_code = code.further().further();
            if relation != Relation::Own || !is_exact {
                let code = if is_exact { code } else { code.further() };
                code.require(
                    shared,
                    &succession::account(shared, relation, last, Some(&survey)),
                )?;
            }
            let stretch = (from, self.identity.count, last.sequence);
            restore::restore(shared, &survey, stretch, self.epoch, redo_code).await?;
            if relation != Relation::Own {
                // A store that lacks part of the history must not pass for its continuation.
                self.identity.renew(
                    shared,
                    self.now,
                    if is_exact {
                        last.frame.lineage()
                    } else {
                        Vec::new()
                    },
                );
                self.identity.is_chosen = true;
            }
            // Without a snapshot to keep, the next one would trim away the rows that an older copy catches up from.
            let own_snapshot = self.identity.snapshot.filter(|_| is_sound);
            self.identity.snapshot = survey
                .newest_snapshot
                .map(|start| (start, self.now))
                .or(own_snapshot);
            is_sound = is_exact && self.identity.snapshot.is_some() && state.holes() == 0;
        }
        self.identity.has_sql |= survey.has_sql;
        self.identity.count = last.frame.count;
        Ok(is_sound)
    }

    /// Takes the journal over from a store with another history.
    async fn take_back(&mut self, last: &Last, code: Code) -> Result<(), Error> {
        let shared = self.shared;
        if succession::may_take_back(shared, &last.frame) {
            tracing::error!(service = %shared.service.name, "another store started while the journal was empty, and is being stopped: what it has done is not taken over");
        } else {
            shared.heartbeat.send(Intent::SetVerified(None)).await?;
            code.require(
                shared,
                &succession::account(shared, Relation::Unrelated, last, None),
            )?;
        }
        self.identity.is_chosen = true;
        // The gap in the count keeps any recovery from running on from one history into the other.
        self.identity.count = self.identity.count.max(last.frame.count) + 1;
        Ok(())
    }
}
