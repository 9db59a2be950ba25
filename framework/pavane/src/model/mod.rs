//! Events, entities, sagas and errors, as the rest of the crate sees them.

pub(crate) mod cause;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod http_limits;
pub(crate) mod inquiry;
pub(crate) mod saga;
pub(crate) mod throttle;
pub(crate) mod trace;
pub(crate) mod value;
pub(crate) mod vitals;
