//! Looks at the events that have been published, and publishes others.

use pavane_protocol::{Envelope, Json};
use serde::Serialize;

use super::Harness;
use crate::Event;
use crate::bus::{Message, Retention};
use crate::model::event::decode;
use crate::testing::timeline;

impl Harness {
    /// The events of this type that have been published, in order. An event that was published
    /// twice is listed once. [`Self::redeliver_all`] has an example.
    ///
    /// # Panics
    ///
    /// If an event of this name cannot be read as an `E`.
    pub fn events<E: Event>(&self) -> Vec<E> {
        let mut events = Vec::new();
        for event in self.history() {
            if event.payload.name != E::NAME {
                continue;
            }
            match decode(&event.payload) {
                Ok(event) => events.push(event),
                Err(failure) => panic!("{failure}"),
            }
        }
        events
    }

    /// Every event that has been published, in order. That includes Pavane's own, such as verdicts.
    pub fn history(&self) -> Vec<Envelope> {
        self.cluster.broker.state.lock().history.clone()
    }

    /// What has happened in each of the last ten sagas, with a line for each event.
    pub fn timeline(&self) -> String {
        timeline::render(&self.history())
    }

    /// Publishes an event as it is, even if it has been published before, and runs until all is
    /// [quiet](Self::quiet).
    pub async fn deliver(&self, event: &Envelope) {
        self.cluster.broker.store_event(event);
        self.quiet().await;
    }

    /// Publishes every event again, the last one first, and runs until all is [quiet](Self::quiet).
    /// Nothing should come of it.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", |service| service.handle(Bank)).await;
    /// test.run::<Checkout>("order-1", &Order { cents: 500 }).await;
    ///
    /// test.redeliver_all().await;
    /// assert_eq!(test.events::<Paid>().len(), 1);
    /// # }
    /// ```
    pub async fn redeliver_all(&self) {
        for event in self.history().iter().rev() {
            self.cluster.broker.store_event(event);
        }
        self.quiet().await;
    }

    /// Publishes JSON to another team's stream, which is named after the subject's first word.
    /// Outside a storm, it then runs until all is [quiet](Self::quiet).
    ///
    /// # Panics
    ///
    /// If the body cannot be written as JSON.
    pub async fn publish_foreign(&self, subject: &str, body: &impl Serialize) {
        let body = match Json::of(body) {
            Ok(json) => json.0,
            Err(error) => panic!("the body for {subject} cannot be written as JSON: {error}"),
        };
        let environment = &self.cluster.environment;
        let message_id = environment.below(u64::MAX);
        let message = Message::plain(subject.into(), message_id, body);
        self.cluster.broker.store(message);

        if !environment.faults_enabled() {
            self.quiet().await;
        }
    }

    /// Makes another team's stream a work queue, which deletes each message that is acknowledged.
    pub fn work_queue(&self, stream: &str) {
        let broker = &self.cluster.broker;
        let mut state = broker.state.lock();
        state.stream_or_new(stream.into(), broker.now()).retention = Retention::WorkQueue;
    }
}
