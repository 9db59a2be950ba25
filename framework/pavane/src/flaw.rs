//! Deliberate bugs, with which the simulator shows that its checks notice a missing safeguard.
//!
//! Most are injected by wrapping the store or the bus. The runtime asks for a flaw only where no
//! wrapper can take the safeguard out.

/// A deliberate bug in a turn's decisions, to show that the simulator notices. Only the simulator
/// can set one. It plants all other bugs by wrapping the store or the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// A cancel of an unknown id is announced as an abort.
    UnknownIsAborted,
    /// An `at_most_once` step rejects past the pivot, and the owner lets it.
    RejectsPastPivot,
}
