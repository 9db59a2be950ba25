//! A replica's first steps among the others of its service.
//!
//! It lists itself in its store's roster, and then asks a running replica for the roster that it
//! sees. The new replica is in that answer only if the two share a store.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::bus::{Bus, PeerReply};
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::handles::membership::Membership;
use crate::handles::supervisor::RETRY;
use crate::model::vitals::read_vitals;
use crate::random::Random;
use crate::tasks::election::{Heartbeat, Intent, Roster};
use crate::tasks::journal::location;
use crate::{Error, ErrorKind};

/// How long it goes on asking while the answer leaves a doubt. After NATS restarts, a running
/// replica takes up to a second to connect again.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Joins the roster, unless the service already runs on another store.
pub(crate) struct Introduction {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub membership: Arc<Membership>,
    pub database: Arc<Database>,
    pub random: Arc<Random>,
    pub heartbeat: Arc<Heartbeat>,
}

/// What one question to the other replicas shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    /// No other replica is connected to the broker.
    Nobody,
    /// One is connected, but did not answer in time.
    Silence,
    /// One answered, and has this replica in its roster.
    SameStore { is_ready: bool },
    /// One answered, and does not have this replica in its roster.
    OtherStore { is_ready: bool },
}

/// What a starting replica knows of its own store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OwnStore {
    /// The service is passive, so any number of stores may run under its name.
    Passive,
    /// It has run before, and is not for certain the same database as then.
    MayBeACopy,
    /// It is new, or the same database as when it last ran.
    NoCopy,
}

/// What a starting replica does about an answer.
#[derive(Debug, PartialEq, Eq)]
enum Next {
    AskAgain,
    Join(Intent),
    /// The service is running on another store.
    Refuse,
}

fn decide(answer: Answer, own_store: OwnStore, waited: Duration) -> Next {
    let may_wait = waited < GRACE_PERIOD;
    let is_passive = own_store == OwnStore::Passive;
    match answer {
        Answer::SameStore { is_ready: true } => Next::Join(Intent::JoinVerified),
        Answer::OtherStore { is_ready: true } if !is_passive => Next::Refuse,
        // The other replica is still starting, and may yet be the one that is refused.
        Answer::OtherStore { .. } if !is_passive && may_wait => Next::AskAgain,
        // The original's replicas may be about to connect again.
        _ if own_store == OwnStore::MayBeACopy && may_wait => Next::AskAgain,
        Answer::Nobody => Next::Join(Intent::JoinAlone),
        _ => Next::Join(Intent::JoinUnverified),
    }
}

impl Introduction {
    pub async fn run(&self) -> Result<(), Error> {
        let own_store = self.own_store().await?;
        let began = Instant::now();
        let intent = loop {
            self.heartbeat.send(Intent::Register).await?;
            let answer = self.ask().await?;
            match decide(answer, own_store, began.elapsed()) {
                Next::AskAgain => sleep(RETRY).await,
                Next::Join(intent) => break intent,
                Next::Refuse => return Err(self.duplicate_store()),
            }
        };

        if !self.service.is_passive {
            let store = &*self.database.store;
            let is_shared = intent == Intent::JoinVerified;
            location::check_and_record(&self.service, &*self.bus, store, &self.random, is_shared)
                .await?;
        }
        Ok(self.heartbeat.send(intent).await?)
    }

    async fn own_store(&self) -> Result<OwnStore, Error> {
        if self.service.is_passive {
            Ok(OwnStore::Passive)
        } else if location::may_be_a_copy(&self.database).await? {
            Ok(OwnStore::MayBeACopy)
        } else {
            Ok(OwnStore::NoCopy)
        }
    }

    async fn ask(&self) -> Result<Answer, Error> {
        let vitals = match self.bus.ask(Bytes::new()).await? {
            PeerReply::Nobody => return Ok(Answer::Nobody),
            PeerReply::Silence => return Ok(Answer::Silence),
            PeerReply::Answer(answer) => read_vitals(&answer)?,
        };
        let is_ready = vitals.ready;
        if vitals.replicas.contains(&self.membership.replica) {
            return Ok(Answer::SameStore { is_ready });
        }
        if !self.service.is_passive {
            self.check_still_listed().await?;
        }
        Ok(Answer::OtherStore { is_ready })
    }

    /// A replica that stalls for longer than a lease is removed from the roster, even of a store
    /// that it does share. Its absence from an answer then says nothing, so it has to start over.
    async fn check_still_listed(&self) -> Result<(), Error> {
        let roster = Roster::read(&self.database).await?;
        if roster.member(&self.membership.replica).is_none() {
            let problem = "the start was too slow to keep its place";
            return Err(Error::new(ErrorKind::StoreUnavailable, problem));
        }
        Ok(())
    }

    fn duplicate_store(&self) -> Error {
        let message = format!(
            "`{}` is already running on another store than {}, and a service has one: give this \
             replica the same database, or stop the others to replace theirs",
            self.service.name,
            self.database.store.location().address
        );
        Error::new(ErrorKind::DuplicateStore, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT_ONCE: Duration = Duration::ZERO;
    const JOIN_UNVERIFIED: Next = Next::Join(Intent::JoinUnverified);

    #[test]
    fn a_ready_replica_with_the_same_store_removes_all_doubt() {
        let answer = Answer::SameStore { is_ready: true };
        let next = decide(answer, OwnStore::MayBeACopy, AT_ONCE);
        assert_eq!(next, Next::Join(Intent::JoinVerified));
    }

    #[test]
    fn a_ready_replica_with_another_store_means_a_refusal() {
        let answer = Answer::OtherStore { is_ready: true };
        assert_eq!(decide(answer, OwnStore::NoCopy, AT_ONCE), Next::Refuse);
        assert_eq!(decide(answer, OwnStore::NoCopy, GRACE_PERIOD), Next::Refuse);
    }

    #[test]
    fn a_starting_replica_with_another_store_is_given_time() {
        let answer = Answer::OtherStore { is_ready: false };
        assert_eq!(decide(answer, OwnStore::NoCopy, AT_ONCE), Next::AskAgain);
        assert_eq!(
            decide(answer, OwnStore::NoCopy, GRACE_PERIOD),
            JOIN_UNVERIFIED
        );
    }

    #[test]
    fn a_passive_service_may_run_on_several_stores() {
        for is_ready in [false, true] {
            let answer = Answer::OtherStore { is_ready };
            assert_eq!(decide(answer, OwnStore::Passive, AT_ONCE), JOIN_UNVERIFIED);
        }
    }

    #[test]
    fn only_a_possible_copy_waits_for_a_better_answer() {
        for (answer, intent) in [
            (Answer::Nobody, Intent::JoinAlone),
            (Answer::Silence, Intent::JoinUnverified),
            (
                Answer::SameStore { is_ready: false },
                Intent::JoinUnverified,
            ),
        ] {
            let join = Next::Join(intent);
            assert_eq!(decide(answer, OwnStore::NoCopy, AT_ONCE), join);
            assert_eq!(
                decide(answer, OwnStore::MayBeACopy, AT_ONCE),
                Next::AskAgain
            );
            assert_eq!(decide(answer, OwnStore::MayBeACopy, GRACE_PERIOD), join);
        }
    }
}
