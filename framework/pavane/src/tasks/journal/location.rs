//! Tells a store from a copy of it, by where it is.
//!
//! A store remembers the addresses that it has been reached by. After a failover, or when a backup
//! is put back, the address is the same. At any other address the store has been either moved or
//! copied, and only a person knows which.

use serde::{Deserialize, Serialize};

use super::Identity;
use crate::Error;
use crate::bus::{Bus, Stream};
use crate::definition::ServiceDefinition;
use crate::handles::consent::ResumeCode;
use crate::handles::database::Database;
use crate::random::Random;
use crate::record::RecordKey;
use crate::record::Records;

use crate::store::{Changes, Location, Store};

const MAX_ADDRESSES: usize = 16;

/// Where a store has run. Its layout is frozen.
#[derive(Default, Serialize, Deserialize)]
struct KnownLocations {
    /// The address that was used last comes last.
    addresses: Vec<String>,
    /// The latest [`Location::fingerprint`].
    fingerprint: String,
}

/// What its location says about a store that has run before.
#[derive(Debug, PartialEq, Eq)]
enum Arrival {
    /// It is where it has run before.
    SamePlace,
    /// It is somewhere new, and there is a journal. It takes over only if a person agrees.
    MovedOrCopied,
    /// It is somewhere new, and there is no journal. It may be a copy with a NATS server of its
    /// own, so it starts a history of its own.
    Detached,
}

impl KnownLocations {
    fn key() -> RecordKey<Self> {
        RecordKey::local("places")
    }

    fn classify(&self, location: &Location, has_journal: bool) -> Arrival {
        // A store of format 1 has recorded no address, and is taken to be where it belongs.
        let is_known = self.addresses.is_empty()
            || self.fingerprint == location.fingerprint
            || self.addresses.contains(&location.address);
        if is_known {
            Arrival::SamePlace
        } else if has_journal {
            Arrival::MovedOrCopied
        } else {
            Arrival::Detached
        }
    }

    fn add(&mut self, location: Location) {
        self.addresses.retain(|known| *known != location.address);
        self.addresses.push(location.address);
        let excess = self.addresses.len().saturating_sub(MAX_ADDRESSES);
        self.addresses.drain(..excess);
        self.fingerprint = location.fingerprint;
    }
}

/// Whether the store has run before, and is not for certain the same database as then.
pub(crate) async fn may_be_a_copy(database: &Database) -> Result<bool, Error> {
    let known: Option<KnownLocations> = database.read(&KnownLocations::key()).await?;
    if let Some(known) = known
        && known.fingerprint == database.store.location().fingerprint
    {
        return Ok(false);
    }
    let identity: Option<Identity> = database.read(&Identity::key()).await?;
    Ok(identity.is_some())
}

/// Records where the store is, and gives it a new id if that is somewhere new.
///
/// `is_shared` says that a ready replica has this same store, so that a new address is only another
/// way to reach it.
pub(crate) async fn check_and_record(
    service: &ServiceDefinition,
    bus: &dyn Bus,
    store: &dyn Store,
    random: &Random,
    is_shared: bool,
) -> Result<(), Error> {
    bus.prepare(&Stream::Journal).await?;
    let has_journal = bus.state(&Stream::Journal).await?.messages > 0;
    let location = store.location();

    let mut session = store.session().await?;
    let mut records = Records::new(session.begin().await?);
    records
        .load(vec![
            Identity::key().untyped(),
            KnownLocations::key().untyped(),
        ])
        .await?;
    let mut known: KnownLocations = records.get(&KnownLocations::key())?.unwrap_or_default();
    let identity: Option<Identity> = records.get(&Identity::key())?;

    let arrival = known.classify(&location, has_journal);
    if let Some(mut identity) = identity
        && !is_shared
        && arrival != Arrival::SamePlace
    {
        identity.check_owner(service)?;
        if arrival == Arrival::MovedOrCopied {
            require_consent_to_move(service, &identity, &known, &location)?;
            identity.take_new_id(random, records.now, identity.lineage());
            identity.is_chosen = true;
        } else {
            identity.take_new_id(random, records.now, Vec::new());
            identity.is_chosen = false;
        }
        records.put(&Identity::key(), &identity, None);
        known.addresses.clear();
    }

    known.add(location);
    records.put(&KnownLocations::key(), &known, None);
    records.commit(None, Changes::default()).await?;
    Ok(())
}

fn require_consent_to_move(
    service: &ServiceDefinition,
    identity: &Identity,
    known: &KnownLocations,
    location: &Location,
) -> Result<(), Error> {
    let last_address = known.addresses.last().map_or("", String::as_str);
    let explanation = format!(
        "the store of `{}` is at {}, but it last ran at {last_address}. If this is a copy, such as \
         one for staging, it needs a NATS server or account of its own. If the database has been \
         moved, this one can take over: it catches up from the journal, and the one at the old \
         address no longer runs.",
        service.name, location.address
    );
    // The shape of what is hashed is frozen, so that a code from one release works in the next.
    let situation = (identity.store, identity.count, &location.address);
    ResumeCode::new(service, &situation).require(service, &explanation)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn location(address: &str, fingerprint: &str) -> Location {
        Location {
            address: address.into(),
            fingerprint: fingerprint.into(),
        }
    }

    fn ran_at_home() -> KnownLocations {
        let mut known = KnownLocations::default();
        known.add(location("home", "first"));
        known
    }

    #[test]
    fn a_known_address_or_a_known_database_is_the_same_place() {
        for location in [location("home", "restored"), location("alias", "first")] {
            assert_eq!(ran_at_home().classify(&location, true), Arrival::SamePlace);
        }
    }

    #[test]
    fn a_store_that_has_recorded_no_address_is_where_it_belongs() {
        let arrival = KnownLocations::default().classify(&location("away", "second"), true);
        assert_eq!(arrival, Arrival::SamePlace);
    }

    #[test]
    fn a_new_place_needs_a_person_only_if_there_is_a_journal() {
        let away = location("away", "second");
        assert_eq!(ran_at_home().classify(&away, true), Arrival::MovedOrCopied);
        assert_eq!(ran_at_home().classify(&away, false), Arrival::Detached);
    }

    #[test]
    fn the_address_that_was_used_longest_ago_is_forgotten_first() {
        let mut known = ran_at_home();
        for number in 1..MAX_ADDRESSES {
            known.add(location(&number.to_string(), "first"));
        }
        known.add(location("home", "first"));
        known.add(location("new", "first"));

        assert_eq!(known.addresses.len(), MAX_ADDRESSES);
        assert_eq!(known.addresses[0], "2");
        assert!(known.addresses.contains(&"home".into()));
    }
}
