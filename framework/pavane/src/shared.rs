//! The name under which the auditor still takes a whole replica.

pub(crate) type Shared = crate::replica::Replica;
