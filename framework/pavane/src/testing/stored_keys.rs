//! The keys of those of Pavane's own records that the simulator looks at. They are part of the
//! stored format.

use crate::record::key::{Key, Tag};

/// The store's identity, and its position in the journal.
pub(super) fn identity() -> Key {
    crate::tasks::journal::Identity::key().untyped()
}

/// The list of live replicas, and their leader.
pub(super) fn roster() -> Key {
    Key::new(Tag::Local, &[b"roster"])
}

/// The auditor's position in the event stream.
pub(super) fn audit() -> Key {
    Key::new(Tag::Local, &[b"audit"])
}

/// The random number by which the auditor recognises its own last write.
pub(super) fn audit_stamp() -> Key {
    Key::new(Tag::Local, &[b"audit-stamp"])
}

/// The subjects that any build of the service has subscribed to.
pub(super) fn filters() -> Key {
    Key::new(Tag::Meta, &[b"filters"])
}

/// The time before which inbox records may be gone.
pub(super) fn watermark() -> Key {
    Key::new(Tag::Meta, &[b"forgotten"])
}
