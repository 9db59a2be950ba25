//! Tells those who wait, on this replica and on the others, what has reached the journal.

use std::sync::Arc;

use pavane_protocol::Version;

use crate::handles::durability::Durability;
use crate::handles::membership::Membership;
use crate::handles::peers::{Note, Peers};
use crate::handles::watchers::Decided;
use crate::record::key::{Key, Tag};
use crate::record::{self, Row, SagaRecord};

/// Keeps a note well within the broker's limit on the size of a message.
const VERDICTS_PER_NOTE: usize = 256;

/// Announces outbox rows, and the verdicts in them, once no loss of the store can undo them.
pub(crate) struct Announcer {
    pub membership: Arc<Membership>,
    pub durability: Arc<Durability>,
    pub peers: Peers,
}

impl Announcer {
    pub(super) async fn announce(&self, ids: &[Version], rows: &[Row]) {
        let watchers = &self.durability.watchers;
        let has_peers = self.membership.has_peers();
        // Which sagas the other replicas watch is not known here, so they are told of all.
        let verdicts = verdicts_in(rows, |saga| has_peers || watchers.is_watched(saga));
        if has_peers {
            self.tell_peers(ids, &verdicts).await;
        }
        watchers.announce(ids, verdicts);
    }

    /// The first note names the rows, and is sent even if there is no verdict.
    async fn tell_peers(&self, ids: &[Version], verdicts: &[(Key, Decided)]) {
        let mut chunks = verdicts.chunks(VERDICTS_PER_NOTE);
        let first = Note::Journalled {
            rows: ids.to_vec(),
            verdicts: chunks.next().unwrap_or_default().to_vec(),
        };
        self.peers.broadcast(&first).await;

        for chunk in chunks {
            let further = Note::Journalled {
                rows: Vec::new(),
                verdicts: chunk.to_vec(),
            };
            self.peers.broadcast(&further).await;
        }
    }
}

/// The verdicts that these rows record. Only the records of wanted sagas are decoded.
fn verdicts_in(rows: &[Row], is_wanted: impl Fn(&Key) -> bool) -> Vec<(Key, Decided)> {
    let mut verdicts = Vec::new();
    for write in rows.iter().flat_map(|row| &row.writes) {
        if !write.key.is(Tag::Owner) || !is_wanted(&write.key) {
            continue;
        }
        if let Ok(saga) = record::decode::<SagaRecord>(&write.key, &write.value)
            && let Some(decided) = Decided::of(&saga)
        {
            verdicts.push((write.key.clone(), decided));
        }
    }
    verdicts
}
