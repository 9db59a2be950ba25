//! Tells turns what the replica knows at present.

use std::sync::Arc;

use super::database::Database;
use super::history::History;
use super::lifecycle::Lifecycle;
use super::membership::Membership;
use crate::bus::Bus;
use crate::store::StoreResult;
use crate::turn::{FactSource, Facts, StoreFacts};

pub(crate) struct LiveFacts {
    pub bus: Arc<dyn Bus>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub database: Arc<Database>,
    pub history: Arc<History>,
}

impl FactSource for LiveFacts {
    fn facts(&self) -> Facts {
        Facts {
            first_seen: self.history.all_first_seen(),
            max_payload: self.bus.max_payload(),
            is_stopping: self.lifecycle.is_stopping(),
        }
    }

    fn store_facts(&self, epoch: Option<i64>) -> StoreResult<StoreFacts> {
        // A heartbeat sets the other facts before the verified epoch. So reading that first makes
        // sure that they are at least as new.
        let generation = self.database.verification.check(epoch)?;
        let watermarks = self.history.watermarks();
        Ok(StoreFacts {
            generation,
            watermark: watermarks.effective,
            stored_watermark: watermarks.stored,
            last_crash_in_loop: self.membership.last_crash_in_loop(),
        })
    }
}
