//! Folds what services announce: parked work, its release, and their manifests.

use std::collections::BTreeSet;

use pavane::Error;
use pavane::protocol::{Envelope, Notice, Topic};

use crate::api::ParkedItem;
use crate::db::Db;
use crate::tables::{manifests, parked};

/// The notice in an event, if it is one that this release can read.
pub fn notice_in(event: &Envelope) -> Option<Notice> {
    match event.topic() {
        Topic::Notice(_) => event.payload.body.parse().ok(),
        _ => None,
    }
}

pub async fn fold(db: &mut Db<'_>, events: &[&Envelope]) -> Result<(), Error> {
    let mut newly_parked = Vec::new();
    let mut released = BTreeSet::new();
    for event in events {
        match notice_in(event) {
            Some(Notice::Parked(failure)) => {
                newly_parked.push(ParkedItem::from_notice(event, failure));
            }
            Some(Notice::Unparked(id)) => {
                released.insert(id);
            }
            Some(Notice::Manifest(manifest)) => {
                manifests::save(db, &event.source, event.time, manifest).await?;
            }
            _ => {}
        }
    }
    parked::add(db, newly_parked).await?;
    parked::release(db, released).await
}
