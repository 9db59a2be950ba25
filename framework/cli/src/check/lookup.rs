//! Finds handlers and events in a set of manifests.

use pavane::protocol::{Contract, EventShape, HandlerInfo, Name};
use pavane_tracker::flows::Manifests;

/// Each service that has a handler of this name, with that handler.
pub fn services_with<'a>(
    manifests: &'a Manifests,
    handler: &str,
) -> impl Iterator<Item = (&'a Name, &'a HandlerInfo)> {
    manifests
        .iter()
        .filter_map(move |(service, manifest)| Some((service, manifest.handler(handler)?)))
}

/// The handler of this name, in the first service that has one.
pub fn find_handler<'a>(manifests: &'a Manifests, name: &str) -> Option<&'a HandlerInfo> {
    let (_, handler) = services_with(manifests, name).next()?;
    Some(handler)
}

/// The contract of a step or guest, if it has a handler whose manifest states one.
pub fn find_contract<'a>(manifests: &'a Manifests, handler: &str) -> Option<&'a Contract> {
    find_handler(manifests, handler)?.contract.as_ref()
}

/// Each service that knows an event of this name, with the shape that it knows.
pub fn shapes_of<'a>(
    manifests: &'a Manifests,
    event: &'a str,
) -> impl Iterator<Item = (&'a Name, &'a EventShape)> {
    manifests.iter().flat_map(move |(service, manifest)| {
        let shapes = manifest.events.iter();
        shapes
            .filter(move |shape| shape.name == event)
            .map(move |shape| (service, shape))
    })
}
