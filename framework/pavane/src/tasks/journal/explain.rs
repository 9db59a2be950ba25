//! Tells a person what a comparison has found, and what going on would do.

use pavane_protocol::Timestamp;

use super::compare::Relation;
use super::dry_run::{DryRun, Obstacle};
use crate::definition::ServiceDefinition;

/// What every explanation mentions.
pub(super) struct Situation<'a> {
    pub service: &'a ServiceDefinition,
    /// The store's address.
    pub address: String,
    /// When the journal was last written to.
    pub last_write: Timestamp,
}

impl Situation<'_> {
    /// For a store that does not share the history of the journal's last writer.
    pub fn explain_stranger(&self) -> String {
        format!(
            "{} has been replaced by one that does not share its history, and that last wrote to \
             the journal at {}. Keep both until you know which is the right one. This one can be \
             put back as it is: what the other has done is not taken over, and the events that it \
             handled are handled again. Sagas that it decided keep their verdicts, so check those \
             that were committed.",
            self.store(),
            self.last_write
        )
    }

    /// For a store that would catch up.
    pub fn explain_catch_up(&self, relation: Relation, dry_run: &DryRun) -> String {
        let mut text = self.explain_relation(relation);
        if dry_run.redoable_count > 0 && relation != Relation::Own {
            text += &format!(
                " Catching up makes {} changes to your own tables again, so those tables must be \
                 no newer than this store.",
                dry_run.redoable_count
            );
        }
        let mut views = self.service.registry.views.values();
        if relation == Relation::Empty && views.any(|view| view.runs_sql()) {
            text += " Its views on SQL start again as a new generation, from the events that the \
                     stream still holds.";
        }
        if let Some(obstacle) = dry_run.obstacle() {
            text += &format!(
                " It cannot catch up in full, because {}. Put back a newer backup, or mend the \
                 data by hand.",
                explain_obstacle(obstacle, dry_run)
            );
        }
        text
    }

    fn explain_relation(&self, relation: Relation) -> String {
        let store = self.store();
        let last_write = self.last_write;
        match relation {
            Relation::Own => format!("{store} is behind its journal."),
            Relation::Empty => format!(
                "{store} is empty, but another store has run under that name, and last wrote to \
                 its journal at {last_write}. If that store still exists, this is the wrong place: \
                 check DATABASE_URL, PAVANE_SCHEMA and PAVANE_DATA. If it is lost, this store can \
                 be rebuilt from the journal and take its place."
            ),
            Relation::Replaced => format!(
                "{store} has been replaced by another, which last wrote to the journal at \
                 {last_write}. If that one is in use, this is the wrong place. If it is lost or \
                 was a mistake, this one can be put back: it catches up with what the other has \
                 done."
            ),
        }
    }

    fn store(&self) -> String {
        format!("the store of `{}` at {}", self.service.name, self.address)
    }
}

fn explain_obstacle(obstacle: Obstacle, dry_run: &DryRun) -> String {
    match obstacle {
        Obstacle::Fork => "it has unpublished commits that another copy of it has overtaken".into(),
        Obstacle::Gap => "its journal is switched off or has a gap".into(),
        Obstacle::SqlBeforeSnapshot => {
            "the journal no longer goes back far enough to redo the changes to your own tables"
                .into()
        }
        Obstacle::SqlNotRedoable => {
            let mut listed = dry_run.lost.join(", ");
            if dry_run.lost_count > dry_run.lost.len() {
                listed += " and more";
            }
            format!(
                "{} changes to your own tables are not `replayable`, or this build lacks their \
                 SQL: {listed}",
                dry_run.lost_count
            )
        }
    }
}
