//! Decides how a store stands to the one that wrote the journal last, and says so in words that a person can act on.

use pavane_protocol::Timestamp;

use super::Identity;
use super::frame::Frame;
use super::survey::Survey;
use crate::shared::Shared;

/// The journal's last frame.
pub(super) struct Last {
    pub sequence: u64,
    pub time: Timestamp,
    pub frame: Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Relation {
    /// This store wrote it, or one whose history this store continues.
    Own,
    /// This store has never run.
    Empty,
    /// The writer continued this store's history, so this store can catch up with it.
    Replaced,
    /// The writer has a history of its own.
    Unrelated,
}

/// `stands` says that the frame at the store's saved position is still there.
pub(super) fn relation(saved: Option<&Identity>, last: &Frame, stands: bool) -> Relation {
    let Some(saved) = saved else {
        return Relation::Empty;
    };
    if saved.lineage().contains(&last.store) {
        return Relation::Own;
    }
    let is_continued = match &last.writer {
        Some(writer) => writer.ancestors.contains(&saved.store),
        None => stands && last.count > saved.count,
    };
    if is_continued {
        Relation::Replaced
    } else {
        Relation::Unrelated
    }
}

/// A store that found the journal empty took the service over without knowing it. The one that was running stays.
pub(super) fn may_take_back(shared: &Shared, last: &Frame) -> bool {
    shared.lifecycle.has_started() && last.writer.as_ref().is_some_and(|writer| !writer.is_chosen)
}

/// What was found, and what going on would do. `survey` is that of the catch-up, if there would be one.
pub(super) fn account(
    shared: &Shared,
    relation: Relation,
    last: &Last,
    survey: Option<&Survey>,
) -> String {
    let store = format!(
        "the store of `{}` at {}",
        shared.service.name,
        shared.database.store.location().address
    );
    let written = last.time;
    let mut account = match relation {
        Relation::Own => format!("{store} is behind its journal."),
        Relation::Empty => format!(
            "{store} is empty, but another store has run under that name, and last wrote to its journal at {written}. \
             If that store still exists, this is the wrong place: check DATABASE_URL, PAVANE_SCHEMA and PAVANE_DATA. \
             If it is lost, this store can be rebuilt from the journal and take its place."
        ),
        Relation::Replaced => format!(
            "{store} has been replaced by another, which last wrote to the journal at {written}. If that one is in \
             use, this is the wrong place. If it is lost or was a mistake, this one can be put back: it catches up with what the other has done."
        ),
        Relation::Unrelated => format!(
            "{store} has been replaced by one that does not share its history, and that last wrote to the journal at \
             {written}. Keep both until you know which is the right one. This one can be put back as it is: what the \
             other has done is not taken over, and the events that it handled are handled again. Sagas that it decided \
             keep their verdicts, so check those that were committed."
        ),
    };
    let Some(survey) = survey else { return account };
    if survey.redone_count > 0 && relation != Relation::Own {
        account += &format!(
            " Catching up makes {} changes to your own tables again, so those tables must be no newer than this store.",
            survey.redone_count
        );
    }
    if relation == Relation::Empty
        && shared
            .service
            .registry
            .views
            .values()
            .any(|view| view.runs_sql())
    {
        account += " Its views on SQL start again as a new generation, from the events that the stream still holds.";
    }
    if let Some(problem) = survey.problem() {
        account += &format!(
            " It cannot catch up in full, because {problem}. Put back a newer backup, or mend the data by hand."
        );
    }
    account
}
