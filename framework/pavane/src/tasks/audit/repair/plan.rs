//! The stored record of a repair, and its choice of what to do next.
//!
//! The layouts of [`Repair`] and of its parts are frozen.

use std::ops::RangeInclusive;

use pavane_protocol::Version;
use serde::{Deserialize, Serialize};

use super::page::PageQuery;
use super::search::Search;
use crate::record::RecordKey;
use crate::store::Direction;
use crate::tasks::audit::loss::Loss;

/// What is left of a repair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Repair {
    search: Search,
    /// The outbox rows that the second pass has yet to reach.
    rows: RangeInclusive<Version>,
    /// It is `None` once the first pass is over, and for a repair that is only a precaution.
    first_pass: Option<FirstPass>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct FirstPass {
    /// The newest row that it has yet to reach.
    next: Version,
    /// How many events it has put back.
    found: usize,
}

/// Which rows of a page have their missing events put back.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Selection {
    /// The rows with an event of any saga. The newest events that were lost may belong to any saga
    /// that was under way, so the first pass puts back a page of them without asking which are
    /// open.
    AllSagas,
    /// The rows with an event of a saga that the store knows to be open, for the rest of that pass.
    OpenSagas,
    /// All rows, in the second pass. A repair that fits in one page needs no first pass.
    Everything,
}

impl Repair {
    /// The record holds `None` while there is no repair.
    pub fn key() -> RecordKey<Option<Self>> {
        RecordKey::local("repair")
    }

    /// `rows` spans the outbox rows whose sent marks lie within the loss, and `stream_last` is the
    /// stream's last sequence once all of them had their marks.
    pub(super) fn new(loss: Loss, rows: RangeInclusive<Version>, stream_last: u64) -> Self {
        let first_pass = if loss.is_certain {
            Some(FirstPass {
                next: *rows.end(),
                found: 0,
            })
        } else {
            None
        };
        let search = Search {
            after: loss.after,
            last: stream_last,
            unreadable: loss.unreadable,
        };
        Self {
            search,
            rows,
            first_pass,
        }
    }

    /// Takes over what an earlier repair had left to do.
    pub(super) fn include(&mut self, earlier: Self) {
        let oldest = self.oldest_row().min(earlier.oldest_row());
        let newest = self.newest_row().max(earlier.newest_row());
        self.rows = oldest..=newest;
        match &mut self.first_pass {
            Some(pass) => pass.next = newest,
            None => self.first_pass = earlier.first_pass,
        }
        self.search.include(earlier.search);
    }

    pub(super) fn search(&self) -> &Search {
        &self.search
    }

    pub(super) fn oldest_row(&self) -> Version {
        *self.rows.start()
    }

    fn newest_row(&self) -> Version {
        *self.rows.end()
    }

    /// Where the next page comes from. Rows before `oldest_unexpired` are left out.
    pub(super) fn next_page(&self, oldest_unexpired: Version) -> PageQuery {
        let oldest = self.oldest_row().max(oldest_unexpired);
        let (newest, direction) = match self.first_pass {
            Some(pass) => (pass.next, Direction::NewestFirst),
            None => (self.newest_row(), Direction::OldestFirst),
        };
        PageQuery {
            sent_after: self.search.after,
            ids: oldest..=newest,
            direction,
        }
    }

    /// What to put back of the page that [`Self::next_page`] gave. `page_events` is a page's size.
    pub(super) fn select(&self, may_have_more_pages: bool, page_events: usize) -> Selection {
        let Some(pass) = self.first_pass else {
            return Selection::Everything;
        };
        let is_only_page = pass.next == self.newest_row() && !may_have_more_pages;
        if is_only_page {
            Selection::Everything
        } else if pass.found < page_events {
            Selection::AllSagas
        } else {
            Selection::OpenSagas
        }
    }

    /// What is left after a page of the first pass, which put back `count` events and did not reach
    /// the rows in `rest`.
    pub(super) fn after_first_pass_page(
        self,
        rest: Option<RangeInclusive<Version>>,
        count: usize,
    ) -> Self {
        let first_pass = match (self.first_pass, rest) {
            (Some(pass), Some(rest)) => Some(FirstPass {
                next: *rest.end(),
                found: pass.found + count,
            }),
            _ => None,
        };
        Self { first_pass, ..self }
    }

    /// What is left, if anything, after a page of which everything was put back.
    pub(super) fn after_second_pass_page(
        self,
        rest: Option<RangeInclusive<Version>>,
    ) -> Option<Self> {
        Some(Self {
            rows: rest?,
            ..self
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::format::decode;

    const PAGE_EVENTS: usize = 16;

    fn rows(oldest: u64, newest: u64) -> RangeInclusive<Version> {
        Version(oldest)..=Version(newest)
    }

    fn after_loss(after: u64, rows: RangeInclusive<Version>) -> Repair {
        Repair::new(
            Loss {
                after,
                unreadable: Vec::new(),
                is_certain: true,
            },
            rows,
            500,
        )
    }

    fn precaution(after: u64, rows: RangeInclusive<Version>) -> Repair {
        Repair::new(
            Loss {
                after,
                unreadable: Vec::new(),
                is_certain: false,
            },
            rows,
            500,
        )
    }

    fn assert_next_page(repair: &Repair, ids: RangeInclusive<Version>, direction: Direction) {
        let query = repair.next_page(Version(0));
        assert_eq!(query.ids, ids);
        assert_eq!(query.direction, direction);
    }

    #[test]
    fn a_stored_repair_opens() {
        let bytes = [1, 2, 3, 1, 4, 5, 6, 7, 1, 8, 9];
        let expected = Repair {
            search: Search {
                after: 2,
                last: 3,
                unreadable: vec![4..=5],
            },
            rows: rows(6, 7),
            first_pass: Some(FirstPass {
                next: Version(8),
                found: 9,
            }),
        };
        assert_eq!(
            decode::<Option<Repair>>("repair", &bytes).unwrap(),
            Some(expected)
        );
    }

    #[test]
    fn a_repair_that_fits_in_one_page_needs_no_first_pass() {
        let repair = after_loss(0, rows(10, 90));
        assert_eq!(repair.select(false, PAGE_EVENTS), Selection::Everything);
        assert_eq!(repair.after_second_pass_page(None), None);
    }

    #[test]
    fn a_long_repair_puts_back_the_newest_sagas_then_open_sagas_then_everything() {
        let repair = after_loss(0, rows(10, 90));
        assert_next_page(&repair, rows(10, 90), Direction::NewestFirst);
        assert_eq!(repair.select(true, PAGE_EVENTS), Selection::AllSagas);

        let repair = repair.after_first_pass_page(Some(rows(10, 60)), PAGE_EVENTS - 1);
        assert_eq!(repair.select(true, PAGE_EVENTS), Selection::AllSagas);

        let repair = repair.after_first_pass_page(Some(rows(10, 30)), 1);
        assert_next_page(&repair, rows(10, 30), Direction::NewestFirst);
        assert_eq!(repair.select(false, PAGE_EVENTS), Selection::OpenSagas);

        let repair = repair.after_first_pass_page(None, 0);
        assert_next_page(&repair, rows(10, 90), Direction::OldestFirst);
        assert_eq!(repair.select(true, PAGE_EVENTS), Selection::Everything);

        let repair = repair.after_second_pass_page(Some(rows(40, 90))).unwrap();
        assert_eq!(repair.oldest_row(), Version(40));
    }

    #[test]
    fn rows_whose_events_would_have_expired_are_left_out() {
        assert_eq!(
            precaution(0, rows(10, 90)).next_page(Version(25)).ids,
            rows(25, 90)
        );
    }

    #[test]
    fn a_second_loss_covers_both_and_starts_the_first_pass_again() {
        let earlier = after_loss(5, rows(10, 90)).after_first_pass_page(Some(rows(10, 30)), 99);
        let mut repair = after_loss(70, rows(50, 80));
        repair.include(earlier);
        assert_eq!(repair, after_loss(5, rows(10, 90)));
    }

    #[test]
    fn a_precaution_lets_the_first_pass_go_on_where_it_was() {
        let earlier = after_loss(5, rows(10, 90)).after_first_pass_page(Some(rows(10, 30)), 99);
        let mut repair = precaution(70, rows(80, 120));
        repair.include(earlier);
        assert_next_page(&repair, rows(10, 30), Direction::NewestFirst);
        assert_eq!(repair.rows, rows(10, 120));
    }
}
