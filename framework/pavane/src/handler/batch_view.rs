//! Views that take every event of the namespace in batches, and keep their own SQL tables.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use pavane_protocol::Envelope;

use crate::handler::outcome::Result;
use crate::store::Sql;

/// An event, with its place in the stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecordedEvent {
    /// Its sequence in the stream. After the broker has lost data, a sequence may be used again.
    pub sequence: u64,
    /// The event.
    pub event: Arc<Envelope>,
}

/// A view that takes every event of the namespace in batches, for tools such as the tracker.
///
/// Add one with [`ServiceBuilder::batch_view`](crate::ServiceBuilder::batch_view). Unlike a
/// [`#[view]`](macro@crate::view), it may be given an event again, and must make that harmless.
pub trait BatchView: Send + Sync + 'static {
    /// Applies events, which come in stream order, to the view's tables.
    ///
    /// The view's position in the stream commits in the same transaction. After an error nothing
    /// commits, and the events are offered again.
    fn apply<'a>(&'a self, events: &'a [RecordedEvent], sql: Sql<'a>) -> BoxFuture<'a, Result<()>>;
}
