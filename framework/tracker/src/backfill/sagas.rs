//! Brings sagas that are older than the stream up to date from the services' stores.

use std::collections::BTreeSet;
use std::time::Duration;

use pavane::Error;
use pavane::admin::Unanswered;
use pavane::protocol::{Name, RunId, Status, Timestamp};
use tokio::time::timeout;

use super::Failure;
use crate::api::Search;
use crate::app::App;
use crate::flows::{self, Manifests};
use crate::fold;
use crate::search::search;
use crate::stores::{StoredSaga, Stores};
use crate::tables::manifests;

/// How long a page waits for the stores. A frozen replica must not hold it up for long.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);

const UNSETTLED: [Status; 4] = [
    Status::Running,
    Status::Completing,
    Status::Compensating,
    Status::NeedsAttention,
];

/// Brings up to date every old saga that a service owns, and that it or the tables have as
/// unsettled.
pub(super) async fn backfill(
    app: &App,
    stores: &Stores<'_>,
    service: &Name,
) -> Result<(), Failure> {
    let mut open = BTreeSet::new();
    let mut cursor = None;
    loop {
        let page = stores.open_sagas(service, cursor).await?;
        open.extend(page.items.iter().map(StoredSaga::run));
        save(app, page.items).await?;
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }

    for (kind, owner) in flows::owners(stores.manifests) {
        if owner == service {
            backfill_settled(app, stores, owner, &kind, &open).await?;
        }
    }
    Ok(())
}

/// Asks how the old sagas settled that the tables have as unsettled, but that are not `open`.
async fn backfill_settled(
    app: &App,
    stores: &Stores<'_>,
    owner: &Name,
    kind: &str,
    open: &BTreeSet<RunId>,
) -> Result<(), Failure> {
    for status in UNSETTLED {
        let mut query = Search {
            kind: kind.into(),
            status: status.as_str().into(),
            until: stores.stream_start.to_string(),
            ..Search::default()
        };
        loop {
            let page = search(&mut app.db(), &query).await?;
            for saga in page.sagas {
                if !open.contains(&saga.run)
                    && let Some(stored) = stores.saga(owner, kind, &saga.id).await?
                {
                    save(app, vec![stored]).await?;
                }
            }
            let Some(next) = page.next else { break };
            query.cursor = next.to_string();
        }
    }
    Ok(())
}

/// What came of [`refresh_saga`].
pub enum Refresh {
    /// The tables have all that there is to know.
    Done,
    Unanswered {
        owner: Name,
        problem: Unanswered,
    },
}

/// Brings one saga up to date from the stores, if it is older than the stream.
///
/// `started` is when it started, if that is known. It spares asking about a saga that is young.
pub async fn refresh_saga(
    app: &App,
    kind: &str,
    id: &str,
    started: Option<Timestamp>,
) -> Result<Refresh, Error> {
    let manifests = manifests::all(&mut app.db()).await?;
    let owners = flows::owners(&manifests);
    let Some((kind, owner)) = owners
        .into_iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(kind))
    else {
        return Ok(Refresh::Done);
    };

    let question = ask_if_old(app, &manifests, owner, &kind, id, started);
    let answer = match timeout(REFRESH_TIMEOUT, question).await {
        Ok(answer) => answer,
        Err(_) => Err(Unanswered::Failed("no answer came in time".into())),
    };
    match answer {
        Ok(Some(saga)) => {
            save(app, vec![saga]).await?;
            Ok(Refresh::Done)
        }
        Ok(None) => Ok(Refresh::Done),
        Err(problem) => Ok(Refresh::Unanswered {
            owner: owner.clone(),
            problem,
        }),
    }
}

async fn ask_if_old(
    app: &App,
    manifests: &Manifests,
    owner: &Name,
    kind: &str,
    id: &str,
    started: Option<Timestamp>,
) -> Result<Option<StoredSaga>, Unanswered> {
    let stream_start = match app.operator.extent().await {
        Ok(extent) => extent.reaches_back_to,
        Err(error) => return Err(Unanswered::Failed(error.to_string())),
    };
    if started.is_some_and(|started| started >= stream_start) {
        return Ok(None);
    }
    let stores = Stores {
        operator: &app.operator,
        manifests,
        stream_start,
    };
    stores.saga(owner, kind, id).await
}

async fn save(app: &App, sagas: Vec<StoredSaga>) -> Result<(), Error> {
    if sagas.is_empty() {
        return Ok(());
    }
    app.database
        .transaction(|mut db| Box::pin(async move { fold::merge_stored(&mut db, &sagas).await }))
        .await
}
