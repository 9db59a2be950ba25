//! The sagas and handlers that the benchmarks run.

use std::time::Duration;

use pavane::Config;
use pavane::prelude::*;
use pavane_tests::http;

use crate::measure::{CALLERS, rate};

/// How many entities the `Sold` events are spread over.
pub const KEYS: usize = 1000;

/// Declares events that each hold one number.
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

saga! {
    /// Three steps that change nothing.
    pub Quick {
        Take:   Job     => Taken;
        Check:  Taken   => Checked;
        Finish: Checked => Done;
    }
}

saga! {
    /// One step that sets a timer, and then waits for ever.
    pub Waiting {
        Take: Job => Taken;
    }
}

saga! {
    /// One step that calls an HTTP participant.
    pub Calling {
        Call: Job => Taken;
    }
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("count")]
pub struct Count(pub usize);

/// Serves all three sagas.
struct Worker {
    participant_url: String,
    http: reqwest::Client,
}

/// Starts the service `worker`, for a benchmark that runs no [`Calling`] saga.
pub async fn spawn_worker(config: Config) -> Result<Service> {
    spawn_calling_worker(config, "").await
}

pub async fn spawn_calling_worker(config: Config, participant_url: &str) -> Result<Service> {
    let worker = Worker {
        participant_url: participant_url.into(),
        http: http::builder().build()?,
    };
    let builder = Service::builder("worker", config).handle(worker);
    Ok(builder.spawn().await?)
}

/// Runs `count` [`Quick`] sagas, and returns how many settled per second.
pub async fn run_quick_sagas(
    worker: &Service,
    count: usize,
    id_of: impl Fn(usize) -> String,
) -> Result<u64> {
    rate(count, CALLERS, async |number| {
        let saga = worker.start::<Quick>(&id_of(number), &Job(number)).await?;
        Ok(saga.settled().await?)
    })
    .await
}

/// Waits until the [`Count`] under a key has reached `goal`. It checks often, since it is timed.
pub async fn wait_for_count(service: &Service, key: &str, goal: usize) -> Result<()> {
    loop {
        if let Some(count) = service.get::<Count>(key).await?
            && count.value.0 >= goal
        {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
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
        let day = Duration::from_secs(86_400);
        cx.schedule(&job.0.to_string(), day, &Alarm(job.0));
        wait()
    }

    #[step(Calling::Call, compensate = none)]
    async fn call(&self, job: &Job) -> Outcome<Taken> {
        let request = self.http.post(&self.participant_url).json(job);
        Ok(request.send().await?.json().await?)
    }

    #[on(timer)]
    fn ring(&self, _: &Alarm) {}

    #[on]
    async fn slow(&self, _: &Slow, cx: &mut Context) {
        tokio::time::sleep(Duration::from_millis(100)).await;
        cx.update("slow", |count: &mut One<Count>| count.or_default().0 += 1);
    }
}

/// Counts `Sold` events in a handler: by key, and in total under the key `all`.
pub struct Tally;

#[pavane::handlers]
impl Tally {
    #[on]
    fn sold(
        &self,
        sold: &Sold,
        #[keys(["all".into(), (sold.0 % KEYS).to_string()])] counts: &mut Many<Count>,
    ) {
        for count in counts.iter_mut() {
            count.or_default().0 += 1;
        }
    }
}

/// Counts `Sold` events by key in a view.
pub struct Sales;

#[pavane::view("sales")]
impl Sales {
    #[on]
    fn sold(&self, sold: &Sold, #[key((sold.0 % KEYS).to_string())] count: &mut One<Count>) {
        count.or_default().0 += 1;
    }
}
