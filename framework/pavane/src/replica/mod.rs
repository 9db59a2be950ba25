//! Builds the parts of one running replica, and starts them in order.

pub(crate) mod declare;
pub(crate) mod introduce;
pub(crate) mod leader;
