//! Compares the store with its journal, and catches the store up if it is behind.

use std::sync::Arc;

use pavane_protocol::Timestamp;

use super::Identity;
use super::catch_up::{CatchUp, check_epoch};
use super::compare::{self, Comparison, Facts, Relation, Remedy};
use super::dry_run::DryRun;
use super::explain::Situation;
use super::identity::SnapshotStart;
use super::reader::{LastFrame, Span, frame_at};
use super::republish::republish;
use crate::bus::{Bus, Stream, StreamState};
use crate::definition::ServiceDefinition;
use crate::handles::consent::ResumeCode;
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::random::Random;
use crate::record::Records;
use crate::store::WENT_BACK;
use crate::tasks::audit::WriteChain;
use crate::tasks::election::{Heartbeat, Intent};
use crate::tasks::publisher::Publisher;
use crate::{Error, ErrorKind};

/// Makes sure that the store holds all that the journal does. It never writes to the journal.
pub(crate) struct Recovery {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub lifecycle: Arc<Lifecycle>,
    pub random: Arc<Random>,
    pub heartbeat: Arc<Heartbeat>,
    pub publisher: Arc<Publisher>,
}

/// What a recovery knows of the store and the journal. Each of its steps brings this up to date.
pub(super) struct Findings {
    /// The store's identity. The changes to it are not saved yet.
    pub identity: Identity,
    /// The store has never run.
    pub is_new_store: bool,
    /// The store's epoch when its identity was read.
    pub epoch: Option<i64>,
    /// The store's time when its identity was read.
    pub now: Timestamp,
    pub journal: StreamState,
    /// The journal holds all that it takes to rebuild the store.
    pub can_rebuild: bool,
}

impl Findings {
    fn saved_identity(&self) -> Option<&Identity> {
        if self.is_new_store {
            None
        } else {
            Some(&self.identity)
        }
    }
}

impl Recovery {
    /// Fails with a resume code where a person has to agree first.
    pub(super) async fn run(&self) -> Result<Findings, Error> {
        let mut findings = self.read_both().await?;
        let Some(last) = LastFrame::find(&*self.bus, &findings.journal).await? else {
            return Ok(findings);
        };
        let at_position = frame_at(&*self.bus, findings.identity.sequence).await?;
        let facts = Facts {
            saved: findings.saved_identity(),
            journal: &findings.journal,
            last: &last,
            at_position: at_position.as_ref(),
        };

        match compare::compare(&facts) {
            Comparison::Intact { can_rebuild } => findings.can_rebuild = can_rebuild,
            Comparison::Stranger => self.take_journal_back(&mut findings, &last).await?,
            Comparison::MayBeBehind { relation, span } => {
                let dry_run = self.dry_run(&findings, span).await?;
                findings.can_rebuild = facts.has_snapshot() && !dry_run.has_gap;
                self.catch_up_if_behind(&mut findings, &last, relation, span, &dry_run)
                    .await?;
                findings.identity.has_sql |= dry_run.has_sql;
                findings.identity.count = last.frame.count;
            }
        }
        Ok(findings)
    }

    /// Reads the store's identity, and then the state of the journal.
    async fn read_both(&self) -> Result<Findings, Error> {
        self.bus.prepare(&Stream::Journal).await?;

        let mut session = self.database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(vec![Identity::key().untyped()]).await?;
        let saved: Option<Identity> = records.get(&Identity::key())?;
        let epoch = records.epoch;
        let now = records.now;
        drop(records);
        drop(session);

        if epoch == Some(WENT_BACK) {
            self.stop_turns().await?;
            return Err(Error::new(ErrorKind::StoreUnverified, "it has gone back"));
        }
        let is_new_store = saved.is_none();
        let identity = saved.unwrap_or_else(|| Identity::new(&self.service, &self.random, now));
        identity.check_owner(&self.service)?;

        Ok(Findings {
            identity,
            is_new_store,
            epoch,
            now,
            journal: self.bus.state(&Stream::Journal).await?,
            can_rebuild: false,
        })
    }

    async fn dry_run(&self, findings: &Findings, span: Span) -> Result<DryRun, Error> {
        let store = &*self.database.store;
        let registry = &self.service.registry;
        let last_row = findings.identity.last_row;
        let dry_run = DryRun::perform(&*self.bus, store, registry, span, last_row).await?;

        // What was found across a failover is true of neither database.
        let epoch = store.session().await?.load_unlocked(&[]).await?.epoch;
        check_epoch(&self.database.verification, Some(epoch), findings.epoch)?;
        Ok(dry_run)
    }

    async fn catch_up_if_behind(
        &self,
        findings: &mut Findings,
        last: &LastFrame,
        relation: Relation,
        span: Span,
        dry_run: &DryRun,
    ) -> Result<(), Error> {
        let code = self.resume_code(findings, last);
        let remedy = compare::choose_remedy(relation, dry_run);
        let required_code = match remedy {
            Remedy::NotNeeded => return Ok(()),
            Remedy::CatchUp => None,
            Remedy::TakeOver => Some(code),
            Remedy::AcceptLoss => Some(code.for_further_loss()),
        };
        self.stop_turns().await?;
        if let Some(required_code) = required_code {
            let explanation = self.situation(last).explain_catch_up(relation, dry_run);
            required_code.require(&self.service, &explanation)?;
        }

        let catch_up = CatchUp {
            service: &self.service,
            database: &self.database,
            epoch: findings.epoch,
            failed_redo_code: code.for_further_loss().for_further_loss(),
        };
        self.catch_up(catch_up, span, dry_run).await?;

        let is_complete = remedy != Remedy::AcceptLoss;
        let identity = &mut findings.identity;
        if relation != Relation::Own {
            // A store that lacks part of the history must not pass for its continuation.
            let ancestors = if is_complete {
                last.frame.lineage()
            } else {
                Vec::new()
            };
            identity.take_new_id(&self.random, findings.now, ancestors);
            identity.is_chosen = true;
        }

        // A usable snapshot is remembered. Otherwise the next one would trim away the rows that an
        // older copy of the store catches up from.
        if let Some(sequence) = dry_run.newest_snapshot {
            let time = findings.now;
            identity.snapshot = Some(SnapshotStart { sequence, time });
        } else if !findings.can_rebuild {
            identity.snapshot = None;
        }
        findings.can_rebuild =
            is_complete && identity.snapshot.is_some() && findings.journal.holes() == 0;
        Ok(())
    }

    async fn catch_up(
        &self,
        catch_up: CatchUp<'_>,
        span: Span,
        dry_run: &DryRun,
    ) -> Result<(), Error> {
        let restored = catch_up.run(&*self.bus, span, dry_run).await?;

        // If these rows were left to the relay, they would be journalled again, out of their order.
        let writes = WriteChain::open(self.database.clone(), self.random.clone()).await?;
        let store = &*self.database.store;
        republish(store, &self.publisher, writes, &restored.unpublished).await?;

        tracing::warn!(
            service = %self.service.name,
            records = restored.record_count,
            "the store has caught up"
        );
        Ok(())
    }

    /// Takes the journal over from a store with another history.
    async fn take_journal_back(
        &self,
        findings: &mut Findings,
        last: &LastFrame,
    ) -> Result<(), Error> {
        if compare::may_take_back_unasked(&last.frame, self.lifecycle.has_started()) {
            tracing::error!(
                service = %self.service.name,
                "another store started while the journal was empty, and is being stopped: what it \
                 has done is not taken over"
            );
        } else {
            let code = self.resume_code(findings, last);
            self.stop_turns().await?;
            code.require(&self.service, &self.situation(last).explain_stranger())?;
        }

        let identity = &mut findings.identity;
        identity.is_chosen = true;
        // The gap in the count keeps any catch-up from running on from one history into the other.
        identity.count = identity.count.max(last.frame.count) + 1;
        Ok(())
    }

    /// Records in the roster that the store is not verified, so that no replica runs a turn.
    async fn stop_turns(&self) -> Result<(), Error> {
        Ok(self.heartbeat.send(Intent::SetVerified(None)).await?)
    }

    /// The shape of what is hashed is frozen, so that a code from one release works in the next.
    fn resume_code(&self, findings: &Findings, last: &LastFrame) -> ResumeCode {
        let saved = findings.saved_identity();
        let own = saved.map(|saved| (saved.store, saved.count));
        let address = self.database.store.location().address;
        let situation = (own, last.frame.store, last.frame.count, address);
        ResumeCode::new(&self.service, &situation)
    }

    fn situation(&self, last: &LastFrame) -> Situation<'_> {
        Situation {
            service: &self.service,
            address: self.database.store.location().address,
            last_write: last.time,
        }
    }
}
