//! How far back a store can tell which events its handlers have had.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pavane_protocol::{Name, Timestamp};

/// A copy of what the store says, so that no turn has to read it.
#[derive(Default)]
pub(crate) struct History {
    watermarks: Mutex<Watermarks>,
    first_seen: Mutex<Arc<BTreeMap<Name, Timestamp>>>,
}

/// Events from before a watermark may have been handled, and then forgotten.
#[derive(Clone, Copy, Default)]
pub(crate) struct Watermarks {
    /// The watermark to go by. It is never older than the horizon.
    pub effective: Timestamp,
    /// The watermark in the store, which follows the inbox records that were really deleted.
    pub stored: Timestamp,
}

impl History {
    pub fn watermarks(&self) -> Watermarks {
        *self.watermarks.lock()
    }

    pub fn set_watermarks(&self, watermarks: Watermarks) {
        *self.watermarks.lock() = watermarks;
    }

    /// The time from which a handler, or a foreign subscription, takes events.
    pub fn first_seen(&self, name: &str) -> Timestamp {
        let first_seen = self.first_seen.lock();
        first_seen.get(name).copied().unwrap_or_default()
    }

    /// The same for every handler that any build of the service has had.
    pub fn all_first_seen(&self) -> Arc<BTreeMap<Name, Timestamp>> {
        self.first_seen.lock().clone()
    }

    pub fn set_first_seen(&self, first_seen: BTreeMap<Name, Timestamp>) {
        *self.first_seen.lock() = Arc::new(first_seen);
    }
}
