//! Lists the work that waits for an operator.

use pavane_protocol::{EventId, Json, Payload, Phase, parked_job};

use super::Service;
use crate::Error;
use crate::handles::parked::{self, ParkedRecord};
use crate::record::DeadLetter;

/// Work that has failed, and waits for an operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parked {
    /// The event that announced it.
    pub id: EventId,
    /// Its name in an operator command. The command is refused if the work has been released, or
    /// parked again, since.
    pub job: String,
    /// Its handler.
    pub handler: String,
    /// Which of the handler's methods failed.
    pub phase: Phase,
    /// The id of its saga.
    pub saga: Option<String>,
    /// The last error.
    pub error: String,
    /// The events that it was given. A message that could not be read is here with its subject as
    /// the name, and its bytes as the body.
    pub events: Vec<Payload>,
}

impl Service {
    /// The oldest parked work, up to `limit` items. It fails with [`Error::Store`] if the store
    /// cannot be read.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// struct Mailer;
    ///
    /// #[pavane::handlers]
    /// impl Mailer {
    ///     #[on]
    ///     fn confirm(&self, _placed: &OrderPlaced) -> Result<()> {
    ///         fatal("the template is missing")
    ///     }
    /// }
    ///
    /// let mailer = harness.service("mailer", |service| service.handle(Mailer)).await;
    /// orders.start::<Checkout>("order-1", &PlaceOrder { cents: 900 }).await?;
    /// harness.quiet().await;
    ///
    /// let parked = mailer.parked(10).await?;
    /// assert_eq!(parked[0].error, "the template is missing");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn parked(&self, limit: usize) -> Result<Vec<Parked>, Error> {
        let page = parked::read_page(&self.replica.database, None, limit).await?;
        page.records.into_iter().map(describe).collect()
    }
}

fn describe(record: ParkedRecord) -> Result<Parked, Error> {
    let ParkedRecord { id, key, work, job } = record;
    let events = match DeadLetter::in_work(&key, &work)? {
        None => work.payloads,
        Some(DeadLetter::Unreadable { subject, body, .. }) => {
            vec![Payload::new(subject, Json(body))]
        }
        Some(DeadLetter::Unhandled(event) | DeadLetter::Unsendable(event)) => vec![event.payload],
    };
    Ok(Parked {
        id,
        job: parked_job(&hex::encode(&key.0), job.phase, id),
        handler: work.handler.into(),
        phase: job.phase,
        saga: work.origin.saga.map(|saga| saga.id.into()),
        error: job.error,
        events,
    })
}
