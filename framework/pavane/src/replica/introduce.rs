//! A replica's first steps among the others of its service.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::ErrorKind;
use crate::bus::PeerReply;
use crate::handles::supervisor::RETRY;
use crate::model::vitals::read_vitals;
use crate::shared::Shared;
use crate::tasks::election::{Intent, Roster};
use crate::tasks::journal::place;

/// After NATS restarts, a running replica takes up to a second to connect again.
const GRACE: Duration = Duration::from_secs(3);

/// What one question to the other replicas shows.
#[derive(PartialEq, Eq)]
enum Company {
    /// A ready replica has the same store.
    Vouches,
    /// A replica with the same store is not ready.
    Unready,
    /// A replica with another store is not ready, and may yet be refused.
    Stranger,
    Silence,
    Nobody,
}

/// Joins the roster. A replica that is running finds this one there only if the two share a store.
pub(crate) async fn introduce(shared: &Shared) -> Result<(), Error> {
    let may_be_a_copy = !shared.service.is_passive && place::may_be_a_copy(shared).await?;
    let began = Instant::now();
    let company = loop {
        shared.heartbeat.send(Intent::Register).await?;
        let company = ask(shared).await?;
        let is_unsure = match company {
            Company::Vouches => false,
            Company::Stranger => true,
            Company::Unready | Company::Silence | Company::Nobody => may_be_a_copy,
        };
        if !is_unsure || began.elapsed() >= GRACE {
            break company;
        }
        sleep(RETRY).await;
    };
    if !shared.service.is_passive {
        place::settle(shared, company == Company::Vouches).await?;
    }
    let beat = match company {
        Company::Vouches => Intent::JoinVerified,
        Company::Nobody => Intent::JoinAlone,
        _ => Intent::JoinUnverified,
    };
    Ok(shared.heartbeat.send(beat).await?)
}

async fn ask(shared: &Shared) -> Result<Company, Error> {
    let vitals = match shared.bus.ask(Bytes::new()).await? {
        PeerReply::Nobody => return Ok(Company::Nobody),
        PeerReply::Silence => return Ok(Company::Silence),
        PeerReply::Answer(answer) => read_vitals(&answer)?,
    };
    if vitals.replicas.contains(&shared.membership.replica) {
        return Ok(if vitals.ready {
            Company::Vouches
        } else {
            Company::Unready
        });
    }
    if shared.service.is_passive {
        return Ok(Company::Unready);
    }
    // A replica that stalls for longer than a lease is struck off, also in a store that it does share.
    if Roster::read(&shared.database)
        .await?
        .replicas
        .iter()
        .all(|member| member.id != shared.membership.replica)
    {
        return Err(Error::new(
            ErrorKind::StoreUnavailable,
            "the start was too slow to keep its place",
        ));
    }
    if !vitals.ready {
        return Ok(Company::Stranger);
    }
    Err(Error::new(
        ErrorKind::DuplicateStore,
        format!(
            "`{}` is already running on another store than {}, and a service has one: give this replica the same \
         database, or stop the others to replace theirs",
            shared.service.name,
            shared.database.store.location().address
        ),
    ))
}
