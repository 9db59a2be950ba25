//! Tells a store from a copy of it, by where it is.
//!
//! A store remembers the addresses that it has been reached by. A failover or a backup that is put back keeps the
//! address. At any other address the store has been either moved or copied, and only a person knows which.

use serde::{Deserialize, Serialize};

use super::Identity;
use crate::Error;
use crate::bus::Stream;
use crate::handles::consent::Code;
use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::{Changes, Location};
use crate::turn::records::Records;

const MOST_ADDRESSES: usize = 16;

#[derive(Default, Serialize, Deserialize)]
struct Places {
    /// The one that was used last comes last.
    addresses: Vec<String>,
    fingerprint: String,
}

impl Places {
    fn key() -> Key {
        Key::local("places")
    }

    /// A store of format 1 has no places, and is taken to be where it belongs.
    fn include(&self, place: &Location) -> bool {
        self.addresses.is_empty()
            || self.fingerprint == place.fingerprint
            || self.addresses.contains(&place.address)
    }
}

/// Whether the store has run before, and is not for certain the same database as then.
pub(crate) async fn may_be_a_copy(shared: &Shared) -> Result<bool, Error> {
    let places: Option<Places> = shared.database.read(&Places::key()).await?;
    let is_same = places
        .is_some_and(|places| places.fingerprint == shared.database.store.location().fingerprint);
    Ok(!is_same
        && shared
            .database
            .read::<Identity>(&Identity::key())
            .await?
            .is_some())
}

/// Records where the store is. `is_vouched_for` says that a running replica has the same store.
pub(crate) async fn settle(shared: &Shared, is_vouched_for: bool) -> Result<(), Error> {
    shared.bus.prepare(&Stream::Journal).await?;
    let has_journal = shared.bus.state(&Stream::Journal).await?.messages > 0;
    let place = shared.database.store.location();

    let mut session = shared.database.store.session().await?;
    let mut records = Records::new(session.begin().await?);
    records.load(vec![Identity::key(), Places::key()]).await?;
    let mut places: Places = records.get(&Places::key())?.unwrap_or_default();
    if let Some(mut identity) = records.get::<Identity>(&Identity::key())?
        && !is_vouched_for
        && !places.include(&place)
    {
        identity.check_owner(shared)?;
        if has_journal {
            let account = format!(
                "the store of `{}` is at {}, but it last ran at {}. If this is a copy, such as one for staging, it \
                 needs a NATS server or account of its own. If the database has been moved, this one can \
                 take over: it catches up from the journal, and the one at the old address no longer runs.",
                shared.service.name,
                place.address,
                places.addresses.last().map_or("", String::as_str)
            );
            Code::new(shared, &(identity.store, identity.count, &place.address))
                .require(shared, &account)?;
        }
        // With no journal it may be a copy on a NATS server of its own, so it starts a history of its own.
        let ancestors = if has_journal {
            identity.lineage()
        } else {
            Vec::new()
        };
        identity.renew(shared, records.now, ancestors);
        identity.is_chosen = has_journal;
        records.put(&Identity::key(), &identity, None);
        places.addresses.clear();
    }
    places.addresses.retain(|address| *address != place.address);
    places
        .addresses
        .drain(..places.addresses.len().saturating_sub(MOST_ADDRESSES - 1));
    places.addresses.push(place.address);
    places.fingerprint = place.fingerprint;
    records.put(&Places::key(), &places, None);
    records.commit(None, Changes::default()).await?;
    Ok(())
}
