//! Changes entities and publishes events from outside any handler.

use std::sync::Arc;

use pavane_protocol::{EventId, Json, Name, Version, check_id};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Pending, Service};
use crate::model::event::encode;
use crate::model::{trace, value};
use crate::record::UpdateAnswer;
use crate::record::key::Key;
use crate::turn::command::{Command, ExpectedVersion, Update, UpdateReply, UpdatedEntity};
use crate::{Context, Entity, Error, ErrorKind, Event, One, Result};

/// The result of [`Service::update`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Updated<A> {
    /// What the closure returned.
    pub answer: A,
    /// The entity's version afterwards, if it exists.
    pub version: Option<Version>,
    /// The ids of the events that the closure emitted.
    pub events: Vec<EventId>,
    /// Whether this is the answer to an earlier request with the same id.
    pub is_repeat: bool,
}

impl<A: DeserializeOwned> Updated<A> {
    fn from_reply(reply: UpdateReply) -> Result<Self, Error> {
        let UpdateAnswer {
            answer,
            version,
            events,
        } = reply.answer;
        // A repeat gets the stored answer, which an older build may have written with another type.
        let answer = answer.parse().map_err(|error| {
            let cause = value::explain_mismatch::<A>(&answer, &error, false);
            Error::new(
                ErrorKind::TypeMismatch,
                format!("the answer cannot be read: {cause}"),
            )
        })?;
        Ok(Self {
            answer,
            version,
            events,
            is_repeat: reply.is_repeat,
        })
    }
}

impl<A> Pending<'_, Updated<A>> {
    /// Makes the change only if the entity is at the version that the caller read. `None` means
    /// that the caller saw no entity.
    ///
    /// If the entity has changed since, the update fails with [`Error::Stale`]. If the caller saw
    /// none and there is one, it fails with [`Error::Blind`].
    pub fn expecting(mut self, version: Option<Version>) -> Self {
        if let Ok(Command::Update(Update {
            entity: Some(entity),
            ..
        })) = &mut self.command
        {
            entity.expected = match version {
                Some(version) => ExpectedVersion::Exactly(version),
                None => ExpectedVersion::Absent,
            };
        }
        self
    }

    /// Gives the request an id, such as an `Idempotency-Key` header. Within the horizon, a repeat
    /// of that id on the same entity changes nothing, and gets the first answer.
    pub fn request(mut self, id: &str) -> Self {
        if let Err(error) = check_id(id) {
            self.command = Err(error.into());
        }
        if let Ok(Command::Update(update)) = &mut self.command
            && let Some(entity) = &update.entity
        {
            update.answer_key = Some(UpdateAnswer::key(id, &entity.key));
        }
        self
    }
}

/// Takes the loaded entity out of the context.
type Open<T> = fn(&mut Context, Name, Key) -> Result<One<T>>;

impl Service {
    /// Changes an entity, and commits whatever `change` emits or schedules along with it.
    ///
    /// `change` runs again if the commit has to be redone, so it must have no other effect.
    ///
    /// # Errors
    ///
    /// If `change` fails or panics, nothing is kept. An [`Error`] that it returns comes back as it
    /// is, and any other failure as [`Error::Failed`]. The update also fails with [`Error::Busy`]
    /// while the service has too much work waiting.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// let earn = |account: &mut One<Account>, _: &mut Context| {
    ///     let account = account.or_default();
    ///     account.points = account.points.checked_add(10).ok_or("too many points")?;
    ///     Ok(account.points)
    /// };
    /// let first = orders.update("ann", earn).request("visit-1").await?;
    /// assert_eq!(first.answer, 10);
    ///
    /// // The same request again changes nothing, and gets the first answer.
    /// let repeat = orders.update("ann", earn).request("visit-1").await?;
    /// assert!(repeat.is_repeat);
    /// assert_eq!(repeat.answer, 10);
    /// # Ok(())
    /// # }
    /// ```
    pub fn update<T: Entity, A: Serialize + DeserializeOwned + 'static>(
        &self,
        key: &str,
        change: impl Fn(&mut One<T>, &mut Context) -> Result<A> + Send + Sync + 'static,
    ) -> Pending<'_, Updated<A>> {
        let open: Open<T> = |context, name, key| One::open(context, (name, key));
        Pending::new(self, entity_update(key, open, change), Updated::from_reply)
    }

    /// Replaces an entity that cannot be read, because it is [damaged](Error::Damaged) or does not
    /// fit its type.
    ///
    /// `change` is given no value, and sets the right one. If it sets none, the entity is deleted.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if the entity can be read, and [`Error::NotFound`] if there is none.
    pub fn repair<T: Entity>(
        &self,
        key: &str,
        change: impl Fn(&mut One<T>) + Send + Sync + 'static,
    ) -> Pending<'_, Updated<()>> {
        let update = entity_update(key, One::open_unreadable, move |entity, _| {
            change(entity);
            Ok(())
        });
        Pending::new(self, update, Updated::from_reply)
    }

    /// Publishes an event through the outbox, and gives its id. It needs only the store.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] if NATS would refuse the event, and [`Error::Busy`] while the outbox is
    /// full.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// #[event("shop.opened")]
    /// struct ShopOpened;
    ///
    /// orders.emit(&ShopOpened).await?;
    ///
    /// harness.quiet().await;
    /// assert_eq!(harness.events::<ShopOpened>(), [ShopOpened]);
    /// # Ok(())
    /// # }
    /// ```
    pub fn emit<E: Event>(&self, event: &E) -> Pending<'_, EventId> {
        Pending::new(self, event_update(None, event), emitted_id)
    }

    /// As [`Self::emit`], for an event that is addressed to a key. See [`Context::send`].
    pub fn send<E: Event>(&self, to: &str, event: &E) -> Pending<'_, EventId> {
        Pending::new(self, event_update(Some(to), event), emitted_id)
    }
}

fn entity_update<T: Entity, A: Serialize + DeserializeOwned + 'static>(
    name: &str,
    open: Open<T>,
    change: impl Fn(&mut One<T>, &mut Context) -> Result<A> + Send + Sync + 'static,
) -> Result<Update, Error> {
    let key = Key::entity(&None, T::NAME, name)?;
    let name = Name::from(name);
    let entity = UpdatedEntity {
        name: name.clone(),
        key: key.clone(),
        expected: ExpectedVersion::Any,
    };
    let closure = move |context: &mut Context| {
        let mut entity = open(context, name.clone(), key.clone())?;
        let answer = change(&mut entity, context)?;
        entity.close(context)?;
        let (answer, _) = value::write("the answer", &answer)?;
        Ok(answer)
    };
    Ok(Update {
        entity: Some(entity),
        answer_key: None,
        trace: trace::current(),
        closure: Arc::new(closure),
    })
}

/// An update that only emits one event.
fn event_update<E: Event>(to: Option<&str>, event: &E) -> Result<Update, Error> {
    if let Some(to) = to {
        check_id(to)?;
    }
    let to = to.map(Name::from);
    let payload = encode(event)?;
    let closure = move |context: &mut Context| {
        context
            .effects
            .get_mut()
            .events
            .push((to.clone(), payload.clone()));
        Ok(Json::default())
    };
    Ok(Update {
        entity: None,
        answer_key: None,
        trace: trace::current(),
        closure: Arc::new(closure),
    })
}

fn emitted_id(reply: UpdateReply) -> Result<EventId, Error> {
    Ok(reply.answer.events[0])
}
