//! Folds events into tables in memory, and reads them back as the routes do.

use pavane::protocol::{
    EventId, Json, Payload, RawVerdict, RunId, SagaRef, Signal, Status, Timestamp, Topic,
};
use pavane::sqlx::{self, Connection, SqliteConnection};

use super::*;
use crate::api::Search;
use crate::db::Dialect;
use crate::search::search;
use crate::tables::tallies::{Counter, Tallies};
use crate::tables::{events, set_up_sql};
use crate::time::first_id_at;

const RETENTION: Duration = Duration::from_secs(1000);

struct Tables(SqliteConnection);

impl Tables {
    async fn new() -> Self {
        let mut connection = SqliteConnection::connect("sqlite::memory:").await.unwrap();
        sqlx::raw_sql(set_up_sql(Dialect::Sqlite))
            .execute(&mut connection)
            .await
            .unwrap();
        Self(connection)
    }

    fn db(&mut self) -> Db<'_> {
        Db::Transaction(Sql::Sqlite(&mut self.0))
    }

    async fn fold(&mut self, events: &[Envelope]) {
        let events: Vec<&Envelope> = events.iter().collect();
        fold_batch(&mut self.db(), &events, RETENTION)
            .await
            .unwrap();
    }

    async fn count_runs(&mut self) -> usize {
        let mut db = self.db();
        let select = db.statement("SELECT run FROM tracker_run");
        select.fetch_all().await.unwrap().len()
    }

    /// The ids of all the sagas that a search finds, over all its pages.
    async fn find(&mut self, mut query: Search) -> Vec<String> {
        let mut ids = Vec::new();
        loop {
            let page = search(&mut self.db(), &query).await.unwrap();
            ids.extend(page.sagas.iter().map(|saga| saga.id.to_string()));
            match page.next {
                Some(next) => query.cursor = next.to_string(),
                None => return ids,
            }
        }
    }
}

fn at(seconds: u64) -> Timestamp {
    Timestamp::default() + Duration::from_secs(1_000_000 + seconds)
}

fn saga(kind: &str, id: &str, started: Timestamp) -> SagaRef {
    SagaRef {
        kind: kind.into(),
        id: id.into(),
        run: RunId(first_id_at(started)),
        plan: "Ask".parse().unwrap(),
        deadline: None,
    }
}

fn event(saga: &SagaRef, time: Timestamp, payload: Payload) -> Envelope {
    let id = EventId(first_id_at(time));
    Envelope {
        saga: Some(saga.clone()),
        ..Envelope::new(id, "desk".into(), time, payload)
    }
}

fn signal(saga: &SagaRef, time: Timestamp, signal: Signal) -> Envelope {
    let topic = Topic::Saga {
        kind: &saga.kind,
        signal: signal.name(),
    };
    let payload = Payload::new(topic.name("desk"), Json::of(&signal).unwrap());
    event(saga, time, payload)
}

fn waiting(saga: &SagaRef, time: Timestamp) -> Envelope {
    let waiting = Signal::Waiting {
        step: 0,
        child: None,
        has_pivot_begun: false,
    };
    signal(saga, time, waiting)
}

fn settled(saga: &SagaRef, time: Timestamp) -> Envelope {
    signal(saga, time, Signal::Settled(RawVerdict::Commit))
}

fn query(prefix: &str) -> Search {
    Search {
        q: prefix.into(),
        ..Search::default()
    }
}

#[tokio::test]
async fn a_run_that_was_pruned_stays_so_and_an_old_one_that_goes_on_is_kept() {
    let mut tables = Tables::new().await;
    let pruned = saga("rent", "a", at(0));
    tables.fold(&[settled(&pruned, at(1))]).await;
    assert_eq!(tables.count_runs().await, 1);

    let young = saga("rent", "a", at(5000));
    tables.fold(&[waiting(&young, at(5000))]).await;
    assert_eq!(tables.count_runs().await, 1);

    tables.fold(&[waiting(&pruned, at(0))]).await;
    assert_eq!(tables.count_runs().await, 1, "a copy that was put back");

    let mailed = Payload::new("mailed", Json::default());
    tables.fold(&[event(&pruned, at(5001), mailed)]).await;
    assert_eq!(tables.count_runs().await, 1, "a late reaction");

    let old = saga("rent", "a", at(5));
    tables.fold(&[waiting(&old, at(5002))]).await;
    assert_eq!(tables.count_runs().await, 2);
}

#[tokio::test]
async fn a_batch_that_is_folded_twice_counts_once() {
    let mut tables = Tables::new().await;
    let rent = saga("rent", "a", at(0));
    let batch = [waiting(&rent, at(0)), settled(&rent, at(1))];
    tables.fold(&batch).await;
    tables.fold(&batch).await;

    let tallies = Tallies::load(&mut tables.db(), 0).await.unwrap();
    let completed = Counter::Status(Status::Completed);
    assert_eq!(tallies.current("rent", completed), 1);
    let stored = events::of_run(&mut tables.db(), &rent).await.unwrap();
    assert_eq!(stored, batch);
}

#[tokio::test]
async fn a_search_merges_kinds_and_statuses_newest_first_over_several_pages() {
    let mut tables = Tables::new().await;
    for number in 0..7 {
        let kind = if number % 2 == 0 { "rent" } else { "loan" };
        let saga = saga(kind, &number.to_string(), at(number));
        if number % 3 == 0 {
            tables.fold(&[settled(&saga, at(number))]).await;
        } else {
            tables.fold(&[waiting(&saga, at(number))]).await;
        }
    }
    let in_pairs = Search {
        limit: "2".into(),
        ..Search::default()
    };

    let all = tables.find(in_pairs.clone()).await;
    assert_eq!(all, ["6", "5", "4", "3", "2", "1", "0"]);

    let completed = Search {
        status: "Completed".into(),
        ..in_pairs.clone()
    };
    assert_eq!(tables.find(completed).await, ["6", "3", "0"]);

    let waiting_rents = Search {
        kind: "RENT".into(),
        awaits: "ask".into(),
        ..in_pairs
    };
    assert_eq!(tables.find(waiting_rents).await, ["4", "2"]);
}

#[tokio::test]
async fn a_prefix_finds_its_sagas_whether_few_or_very_many_have_it() {
    let mut tables = Tables::new().await;
    // So many newer sagas lack the common prefix that the search has to skip them.
    let mut batch = Vec::new();
    for number in 0..12_500 {
        let prefix = if number < 10_200 { "Common" } else { "other" };
        let started = at(0) + Duration::from_millis(number);
        let saga = saga("rent", &format!("{prefix}-{number}"), started);
        batch.push(waiting(&saga, started));
    }
    tables.fold(&batch).await;

    assert_eq!(tables.find(query("common-9999")).await, ["Common-9999"]);
    assert!(tables.find(query("ommon")).await.is_empty());

    let common = tables.find(query("COMMON")).await;
    assert_eq!(common.len(), 10_200);
    assert_eq!(common[0], "Common-10199");
}
