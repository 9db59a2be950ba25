//! Compares the store with its journal, and brings whichever is behind up to the other.

use pavane_protocol::Version;

use super::frame::{Entry, Frame};
use super::{Identity, Journal, restore, survey};
use crate::Error;
use crate::bus::{Start, Stream, StreamState};
use crate::lease::{self, Beat};
use crate::shared::Shared;
use crate::turn::records::Records;

/// The last frame that the journal holds, and its sequence.
async fn last_frame(shared: &Shared, state: &StreamState) -> Result<Option<(u64, Frame)>, Error> {
    if state.messages == 0 {
        return Ok(None);
    } else if let Some(frame) = frame_at(shared, state.last).await? {
        return Ok(Some((state.last, frame)));
    }
    // The journal ends in a hole.
    let (mut feed, mut last) = (shared.bus.read(&Stream::Journal, Start::Sequence(1), &[]).await?, None);
    while !feed.is_at_end() {
        for stored in feed.next(true).await? {
            last = Frame::read(&stored.message().body)?.map(|frame| (stored.sequence, frame)).or(last);
        }
    }
    Ok(last)
}

async fn frame_at(shared: &Shared, sequence: u64) -> Result<Option<Frame>, Error> {
    let stored = if sequence == 0 { None } else { shared.bus.get(&Stream::Journal, sequence).await? };
    Ok(stored.map(|stored| Frame::read(&stored.message().body)).transpose()?.flatten())
}

/// Returns a journal that can be appended to, once the store holds all that the journal does.
pub(crate) async fn open(shared: &Shared) -> Result<Journal, Error> {
    shared.bus.prepare(&Stream::Journal).await?;
    let (saved, epoch, now) = {
        let mut session = shared.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(vec![Identity::key()]).await?;
        (records.get::<Identity>(&Identity::key())?, records.epoch, records.now)
    };
    let state = shared.bus.state(&Stream::Journal).await?;
    let last = last_frame(shared, &state).await?;

    let (service, is_empty) = (&shared.name, saved.is_none());
    let owner = format!("{}.{service}", shared.config.namespace).into();
    let mut identity = match saved {
        Some(saved) if saved.owner != owner => {
            return Err(Error::Config(format!("this store belongs to `{}`, and not to `{owner}`", saved.owner)));
        }
        Some(saved) => saved,
        None => {
            let (store, ancestors) =
                (Version::at(now).uuid(shared.random()), last.iter().map(|(_, frame)| frame.store).collect());
            Identity { owner, store, ancestors, is_whole: shared.config.journal, ..Identity::default() }
        }
    };
    let mut is_sound = identity.snapshot.is_some_and(|(start, _)| start >= state.first) && state.holes() == 0;
    match &last {
        Some((_, frame)) if frame.store != identity.store && !identity.ancestors.contains(&frame.store) => {
            return Err(Error::Recovery(format!(
                "this store of `{service}` was replaced by another, and can never publish again: use that one, or \
                 delete this one to have it rebuilt from the journal"
            )));
        }
        Some((sequence, frame)) if frame.count > identity.count => {
            let stands = frame_at(shared, identity.sequence).await?.is_some_and(|frame| frame.count == identity.count);
            let from = if stands { identity.sequence + 1 } else { state.first };
            let survey = survey::survey(shared, &identity, from, *sequence).await?;
            is_sound &= survey.is_contiguous;
            identity.has_sql |= survey.has_sql;
            if survey.is_outdated || is_empty {
                lease::beat(shared, Beat::Verify(None)).await?;
                let code = format!(
                    "{:x}",
                    xxhash_rust::xxh3::xxh3_64(&crate::record::encode(&(frame.store, frame.count))) as u32
                );
                let is_exact = restore::restore(shared, &survey, (from, identity.count, *sequence), &code).await?;
                identity.snapshot = survey.newest_snapshot.map(|start| (start, now));
                is_sound = is_exact && identity.snapshot.is_some() && state.holes() == 0;
            }
            identity.count = frame.count;
        }
        Some((sequence, frame)) => is_sound &= frame.count == identity.count && *sequence == state.last,
        None => is_sound = false,
    }
    is_sound &= identity.is_whole == shared.config.journal;
    (identity.sequence, identity.is_whole) = (state.last, shared.config.journal);
    identity.snapshot = identity.snapshot.filter(|_| is_sound);

    let mut journal = Journal { identity, epoch, sent: Vec::new(), snapshot: None, has_grown: true };
    shared.save_position(&journal).await?;
    if !is_sound {
        if !is_empty {
            tracing::warn!(%service, "the journal cannot rebuild the store as it stands, so a snapshot is being taken");
        }
        journal.begin_snapshot(shared).await?;
        // A new store's first snapshot is empty, so a recovery can start from nothing and go row by row.
        let mut session = shared.store.session().await?;
        while is_empty && journal.is_snapshotting() {
            journal.continue_snapshot(shared, &mut *session, None).await?;
        }
    } else if last.is_some_and(|(_, frame)| frame.store != journal.identity.store) {
        // From here on, the store that this one replaces is fenced.
        journal.append(shared, &Entry::Ids(Vec::new())).await?;
        shared.save_position(&journal).await?;
    }
    Ok(journal)
}
