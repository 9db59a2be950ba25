//! The handlers that the benchmarks run.

use std::time::Duration;

use pavane::Config;
use pavane::prelude::*;
use pavane_tests::http;

use crate::measure::{CALLERS, rate};

pub const KEYS: usize = 1000;

macro_rules! events {
    ($($name:ident = $wire:literal),*) => {$(
        #[derive(Debug, Event, Serialize, Deserialize)]
        #[event($wire)]
        pub struct $name(pub usize);
    )*};
}

events!(
    Job = "job",
    Taken = "taken",
    Checked = "checked",
    Done = "done",
    Sold = "sold",
    Alarm = "alarm",
    Slow = "slow"
);

saga! { pub Quick { Take: Job => Taken; Check: Taken => Checked; Finish: Checked => Done; } }
saga! { pub Waiting { Take: Job => Taken; } }
saga! { pub Calling { Call: Job => Taken; } }

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("count")]
pub struct Count(pub usize);

struct Worker {
    participant: String,
    http: reqwest::Client,
}

pub async fn worker(config: Config, participant: &str) -> Result<Service> {
    let worker = Worker {
        participant: participant.into(),
        http: http::builder().build()?,
    };
    Ok(Service::builder("worker", config)
        .handle(worker)
        .spawn()
        .await?)
}

/// Runs sagas of three steps within the worker, and returns how many a second.
pub async fn quick(worker: &Service, count: usize, id: impl Fn(usize) -> String) -> Result<u64> {
    rate(count, CALLERS, async |number| {
        Ok(worker
            .start::<Quick>(&id(number), &Job(number))
            .await?
            .settled()
            .await?)
    })
    .await
}

#[pavane::handlers]
impl Worker {
    #[step(Quick::Take, compensate = none)]
    fn take(&self, job: &Job) -> Outcome<Taken> {
        Ok(Taken(job.0))
    }

    #[step(Quick::Check, compensate = none)]
    fn check(&self, taken: &Taken) -> Outcome<Checked> {
        Ok(Checked(taken.0))
    }

    #[step(Quick::Finish, compensate = none)]
    fn finish(&self, checked: &Checked) -> Outcome<Done> {
        Ok(Done(checked.0))
    }

    #[step(Waiting::Take, compensate = none)]
    fn hold(&self, job: &Job, cx: &mut Context) -> Deferred<Taken> {
        cx.schedule(
            &job.0.to_string(),
            Duration::from_secs(86_400),
            &Alarm(job.0),
        );
        wait()
    }

    #[step(Calling::Call, compensate = none)]
    async fn call(&self, job: &Job) -> Outcome<Taken> {
        Ok(self
            .http
            .post(&self.participant)
            .json(job)
            .send()
            .await?
            .json()
            .await?)
    }

    #[on(timer)]
    fn ring(&self, _: &Alarm) {}

    #[on]
    async fn slow(&self, _: &Slow, cx: &mut Context) {
        tokio::time::sleep(Duration::from_millis(100)).await;
        cx.update("slow", |count: &mut One<Count>| count.or_default().0 += 1);
    }
}

pub struct Tally;

#[pavane::handlers]
impl Tally {
    #[on]
    fn sold(
        &self,
        sold: &Sold,
        #[keys(["all".into(), (sold.0 % KEYS).to_string()])] counts: &mut Many<Count>,
    ) {
        counts
            .iter_mut()
            .for_each(|count| count.or_default().0 += 1);
    }
}

pub struct Sales;

#[pavane::view("sales")]
impl Sales {
    #[on]
    fn sold(&self, sold: &Sold, #[key((sold.0 % KEYS).to_string())] count: &mut One<Count>) {
        count.or_default().0 += 1;
    }
}
