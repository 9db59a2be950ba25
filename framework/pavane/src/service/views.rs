//! Reads a view from outside any handler.

use std::time::Duration;

use pavane_protocol::{EventId, Name};
use tokio::time::timeout;

use super::{Service, Versioned, entities};
use crate::record::key::Scope;
use crate::record::{ViewInbox, ViewState};
use crate::{Entity, Error, ErrorKind};

/// A view that another replica keeps does not say when it moves on, so the store is polled.
const POLL: Duration = Duration::from_millis(50);

impl Service {
    /// One of this service's views, to read. It fails with [`Error::Config`] if there is none of
    /// this name.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// #[derive(Event, Serialize, Deserialize)]
    /// #[event("accounts.earned")]
    /// struct Earned {
    ///     customer: String,
    /// }
    ///
    /// struct Loyalty;
    ///
    /// #[pavane::view("loyalty")]
    /// impl Loyalty {
    ///     #[on]
    ///     fn earned(&self, earned: &Earned, #[key(&earned.customer)] account: &mut One<Account>) {
    ///         let account = account.or_default();
    ///         account.points = account.points.saturating_add(1);
    ///     }
    /// }
    ///
    /// let reports = harness.service("reports", |service| service.handle(Loyalty)).await;
    /// let event = orders.emit(&Earned { customer: "ann".into() }).await?;
    ///
    /// let loyalty = reports.view("loyalty")?;
    /// loyalty.seen(event).await?;
    /// let ann = loyalty.get::<Account>("ann").await?.expect("the view has seen her");
    /// assert_eq!(ann.value.points, 1);
    /// # Ok(())
    /// # }
    /// ```
    pub fn view(&self, name: &str) -> Result<ViewReader<'_>, Error> {
        let Some(view) = self.replica.service.registry.views.get(name) else {
            let message = format!("`{}` has no view `{name}`", self.name());
            return Err(Error::new(ErrorKind::WrongService, message));
        };
        Ok(ViewReader {
            service: self,
            stored_name: &view.stored_name,
        })
    }
}

/// Reads a view. While the view is rebuilt, reads go to its old generation until the new one has
/// caught up.
#[derive(Clone, Copy, Debug)]
pub struct ViewReader<'a> {
    service: &'a Service,
    stored_name: &'a Name,
}

impl ViewReader<'_> {
    /// The generation that readers should use. Queries on a SQL view's tables filter by it.
    pub async fn generation(&self) -> Result<u32, Error> {
        let key = ViewState::key(self.stored_name);
        let state = self
            .service
            .replica
            .database
            .read(&key)
            .await?
            .unwrap_or_default();
        Ok(state.live.map_or(0, |live| live.number))
    }

    /// Reads one of the view's entities, as [`Service::get`] does.
    pub async fn get<T: Entity>(&self, key: &str) -> Result<Option<Versioned<T>>, Error> {
        let database = &self.service.replica.database;
        self.read_live(|scope| async move { entities::get(database, &scope, key).await })
            .await
    }

    /// Reads the view's entities of a type, as [`Service::list`] does.
    pub async fn list<T: Entity>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        let database = &self.service.replica.database;
        self.read_live(
            |scope| async move { entities::list(database, &scope, "", after, limit).await },
        )
        .await
    }

    /// Reads in the live generation, and again if that was replaced meanwhile.
    async fn read_live<T, F>(&self, read: impl Fn(Scope) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut generation = self.generation().await?;
        loop {
            let result = read(Some((self.stored_name.clone(), generation))).await;
            let current = self.generation().await?;
            if current == generation {
                return result;
            }
            generation = current;
        }
    }

    /// Waits until the view has folded an event, so that a caller can read its own write.
    ///
    /// It waits for ever for an event of a type that the view does not handle, so put a timeout
    /// around it.
    pub async fn seen(&self, event: EventId) -> Result<(), Error> {
        let replica = &self.service.replica;
        loop {
            let advanced = replica.view_advanced.notified();
            let key = ViewInbox::key(self.stored_name, self.generation().await?, event);
            let inbox = replica.database.read(&key).await?.unwrap_or_default();
            if inbox.0.contains(&event) {
                return Ok(());
            }
            if replica.lifecycle.killed.is_cancelled() {
                return Err(Error::Stopped);
            }
            let _ = timeout(POLL, advanced).await;
        }
    }
}
