//! Makes the list of old parked work agree with a service's store.

use std::collections::BTreeSet;

use pavane::Error;
use pavane::protocol::{EventId, Name, Timestamp};

use super::Failure;
use crate::api::ParkedItem;
use crate::app::App;
use crate::tables::parked;
use crate::time::first_id_at;

/// Lists what the service parked before the stream's start, and removes what it has released since.
pub(super) async fn backfill(
    app: &App,
    service: &Name,
    stream_start: Timestamp,
) -> Result<(), Failure> {
    let first_in_stream = EventId(first_id_at(stream_start));
    let still_parked = add_old_work(app, service, first_in_stream).await?;
    remove_released(app, service, first_in_stream, &still_parked).await?;
    Ok(())
}

/// Returns the ids of all the old work that the service still has parked.
async fn add_old_work(
    app: &App,
    service: &Name,
    first_in_stream: EventId,
) -> Result<BTreeSet<EventId>, Failure> {
    let mut ids = BTreeSet::new();
    let mut cursor = None;
    loop {
        let page = app.operator.parked(service, cursor).await?;
        let items: Vec<ParkedItem> = page
            .items
            .into_iter()
            .filter(|work| work.id < first_in_stream)
            .map(|work| ParkedItem::from_store(service, work))
            .collect();
        ids.extend(items.iter().map(|item| item.id));
        parked::add(&mut app.db(), items).await?;

        match page.next {
            Some(next) if next < first_in_stream => cursor = Some(next),
            _ => return Ok(ids),
        }
    }
}

async fn remove_released(
    app: &App,
    service: &Name,
    first_in_stream: EventId,
    still_parked: &BTreeSet<EventId>,
) -> Result<(), Error> {
    let mut cursor = None;
    loop {
        let page = parked::page(&mut app.db(), cursor).await?;
        let released = page
            .parked
            .iter()
            .filter(|item| item.service == service && item.id < first_in_stream)
            .map(|item| item.id)
            .filter(|id| !still_parked.contains(id))
            .collect();
        parked::release(&mut app.db(), released).await?;

        match page.next {
            Some(next) if next < first_in_stream => cursor = Some(next),
            _ => return Ok(()),
        }
    }
}
