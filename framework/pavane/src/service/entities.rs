//! Reading and changing entities, and reading views, from outside any handler.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{EventId, Json, Name, Version, check_id};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pending::unexpected;
use super::{Pending, Service};
use crate::ErrorKind;
use crate::model::event::encode;
use crate::record::key::{Key, Scope, Tag};
use crate::store::Record;
use crate::tasks::views::ViewState;
use crate::turn::input::{Act, Reply, Run, Update};
use crate::{Context, Entity, Error, Event, Failure, One, Result, model::trace, model::value};

const PAGE: usize = 1024;
/// A view on another replica does not say when it moves on.
const VIEW_POLL: Duration = Duration::from_millis(50);

/// An entity as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versioned<T> {
    /// Its key.
    pub key: String,
    /// Its state.
    pub value: T,
    /// Rises with each change, and never repeats, even after a delete.
    pub version: Version,
}

/// The result of [`Service::update`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Updated<A> {
    /// What the closure returned.
    pub answer: A,
    /// The entity's version afterwards, if it exists.
    pub version: Option<Version>,
    /// The ids of the events that it emitted.
    pub events: Vec<EventId>,
    /// Whether this is the answer to an earlier request with the same id.
    pub is_repeat: bool,
}

impl<A> Pending<'_, Updated<A>> {
    /// Makes the change only if the entity is at the version that the caller read. `None` means that they saw none.
    ///
    /// Otherwise it is an [`Error::Stale`] or an [`Error::Blind`].
    pub fn expecting(mut self, version: Option<Version>) -> Self {
        if let Ok((_, Act::Update(update))) = &mut self.task {
            update.expected = Some(version);
        }
        self
    }

    /// Names the request. A repeat of it on the same entity, within the horizon, changes nothing and gets the first answer.
    pub fn request(mut self, id: &str) -> Self {
        self.task = check_id(id).map_err(Error::from).and(self.task);
        if let Ok((key, Act::Update(update))) = &mut self.task {
            update.answer = Some(Key::new(
                Tag::Answer,
                &[&(id.len() as u16).to_be_bytes(), id.as_bytes(), &key.0],
            ));
        }
        self
    }
}

fn versioned<T: Entity>(skip: usize, record: &Record) -> Result<Versioned<T>, Error> {
    let key = String::from_utf8_lossy(&record.key.0[skip..]).into_owned();
    let (value, _) = value::entity::decode(&key, &record.value)
        .map_err(|error| Failure::from(error).into_error())?;
    Ok(Versioned {
        key,
        value,
        version: record.version,
    })
}

impl Service {
    /// Changes an entity, and commits what `change` emits or schedules with it. If `change` fails, nothing is kept.
    ///
    /// `change` runs again if the commit has to be redone, so it must do nothing but that.
    pub fn update<T: Entity, A: Serialize + DeserializeOwned + 'static>(
        &self,
        key: &str,
        change: impl Fn(&mut One<T>, &mut Context) -> Result<A> + Send + Sync + 'static,
    ) -> Pending<'_, Updated<A>> {
        self.change_entity(key, |cx, name, key| One::open(cx, (name, key)), change)
    }

    /// Replaces an entity that cannot be read, because it is [damaged](Error::Damaged) or does not fit its type.
    ///
    /// `change` gets no entity, and sets the right value. If it sets none, the entity is deleted. An entity that can be
    /// read is left alone, with an [`Error::Conflict`].
    pub fn repair<T: Entity>(
        &self,
        key: &str,
        change: impl Fn(&mut One<T>) + Send + Sync + 'static,
    ) -> Pending<'_, Updated<()>> {
        self.change_entity(key, One::open_unreadable, move |entity, _| {
            change(entity);
            Ok(())
        })
    }

    fn change_entity<T: Entity, A: Serialize + DeserializeOwned + 'static>(
        &self,
        key: &str,
        open: fn(&mut Context, Name, Key) -> Result<One<T>>,
        change: impl Fn(&mut One<T>, &mut Context) -> Result<A> + Send + Sync + 'static,
    ) -> Pending<'_, Updated<A>> {
        let task = Key::entity(&None, T::NAME, key).map(|stored| {
            let name = Name::from(key);
            let chosen = stored.clone();
            let run: Run = Arc::new(move |cx| {
                let mut entity = open(cx, name.clone(), chosen.clone())?;
                let answer = change(&mut entity, cx)?;
                entity.close(cx)?;
                let (answer, _) = value::write("the answer", &answer)?;
                Ok(answer)
            });
            (
                stored,
                Act::Update(Update {
                    key: Some(key.into()),
                    answer: None,
                    expected: None,
                    trace: trace::current(),
                    run,
                }),
            )
        });
        Pending::new(self, task, |reply| match reply {
            Reply::Updated(updated, is_repeat) => {
                let answer = updated.answer.parse().map_err(|error| {
                    let cause = value::explain_mismatch::<A>(&updated.answer, &error, false);
                    Error::new(
                        ErrorKind::TypeMismatch,
                        format!("the answer cannot be read: {cause}"),
                    )
                })?;
                Ok(Updated {
                    answer,
                    version: updated.version,
                    events: updated.events,
                    is_repeat,
                })
            }
            reply => Err(unexpected(reply)),
        })
    }

    /// Publishes an event through the outbox.
    pub fn emit<E: Event>(&self, event: &E) -> Pending<'_, EventId> {
        self.emit_to(None, event)
    }

    /// Publishes an event that is addressed to a key, as [`Context::send`] does.
    pub fn send<E: Event>(&self, to: &str, event: &E) -> Pending<'_, EventId> {
        self.emit_to(Some(to), event)
    }

    fn emit_to<E: Event>(&self, to: Option<&str>, event: &E) -> Pending<'_, EventId> {
        let task = to
            .map_or(Ok(()), check_id)
            .map_err(Error::from)
            .and_then(|()| encode(event))
            .map(|event| {
                let to = to.map(Name::from);
                let run: Run = Arc::new(move |cx| {
                    cx.effects
                        .get_mut()
                        .events
                        .push((to.clone(), event.clone()));
                    Ok(Json::default())
                });
                (
                    Key::default(),
                    Act::Update(Update {
                        key: None,
                        answer: None,
                        expected: None,
                        trace: trace::current(),
                        run,
                    }),
                )
            });
        Pending::new(self, task, |reply| match &reply {
            Reply::Updated(updated, _) => updated
                .events
                .first()
                .copied()
                .ok_or_else(|| unexpected(reply.clone())),
            _ => Err(unexpected(reply)),
        })
    }

    /// Reads an entity. While the store catches up after a failover, this waits, and after 5 s fails for now.
    pub async fn get<T: Entity>(&self, key: &str) -> Result<Option<Versioned<T>>, Error> {
        self.get_in(&None, key).await
    }

    async fn get_in<T: Entity>(
        &self,
        scope: &Scope,
        key: &str,
    ) -> Result<Option<Versioned<T>>, Error> {
        let stored = Key::entity(scope, T::NAME, key)?;
        let found = self
            .shared
            .database
            .lookup_verified(std::slice::from_ref(&stored))
            .await?;
        found
            .first()
            .map(|record| versioned(stored.0.len() - key.len(), record))
            .transpose()
    }

    /// Reads up to `limit` entities of a type, in key order, after the key `after`. Pages are not one snapshot.
    pub async fn list<T: Entity>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        self.list_in(&None, "", after, limit).await
    }

    /// Reads the state that an entity keeps for its partners, like [`Self::list`]. Each key is the partner's alone.
    pub async fn partners<T: Entity>(
        &self,
        key: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        self.list_in(&None, &crate::partner(key, ""), after, limit)
            .await
    }

    async fn list_in<T: Entity>(
        &self,
        scope: &Scope,
        prefix: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        let all = Key::entities(scope, T::NAME, prefix);
        let mut from = after.map_or(all.clone(), |after| {
            Key::entities(scope, T::NAME, &[prefix, after].concat()).successor()
        });
        self.shared.database.confirm_verified().await?;
        let (mut session, mut entities) = (self.shared.database.read_session().await?, Vec::new());
        while entities.len() < limit {
            let page = session
                .scan(&from, &all.prefix_end(), PAGE.min(limit - entities.len()))
                .await?;
            let Some(last) = page.last() else { break };
            from = last.key.successor();
            page.iter().try_for_each(|record| {
                versioned(all.0.len(), record).map(|entity| entities.push(entity))
            })?;
        }
        Ok(entities)
    }

    /// One of this service's views, to read.
    pub fn view(&self, name: &str) -> Result<ViewReader<'_>, Error> {
        let view = self.shared.service.registry.views.get(name);
        let view = view.ok_or_else(|| {
            Error::new(
                ErrorKind::WrongService,
                format!("`{}` has no view `{name}`", self.name()),
            )
        })?;
        Ok(ViewReader {
            service: self,
            name: &view.stored_name,
        })
    }
}

/// Reads a view. While it is rebuilt, reads go to the old generation until the new one has caught up.
#[derive(Clone, Copy, Debug)]
pub struct ViewReader<'a> {
    service: &'a Service,
    name: &'a Name,
}

impl ViewReader<'_> {
    /// The generation that readers should use. A SQL view's queries filter by it.
    pub async fn generation(&self) -> Result<u32, Error> {
        let state = self
            .service
            .shared
            .database
            .read::<ViewState>(&Key::view_state(self.name))
            .await?;
        Ok(state
            .and_then(|state| state.live)
            .map_or(0, |live| live.number))
    }

    /// Reads in the live generation, and again if that was swapped meanwhile.
    async fn read<T, F: Future<Output = Result<T, Error>>>(
        &self,
        read: impl Fn(u32) -> F,
    ) -> Result<T, Error> {
        let mut generation = self.generation().await?;
        loop {
            let (found, current) = (read(generation).await, self.generation().await?);
            if std::mem::replace(&mut generation, current) == current {
                return found;
            }
        }
    }

    /// Reads one of the view's entities.
    pub async fn get<T: Entity>(&self, key: &str) -> Result<Option<Versioned<T>>, Error> {
        self.read(|generation| async move {
            self.service
                .get_in(&Some((self.name.clone(), generation)), key)
                .await
        })
        .await
    }

    /// Reads the view's entities of a type, as [`Service::list`] does.
    pub async fn list<T: Entity>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        self.read(|generation| async move {
            self.service
                .list_in(&Some((self.name.clone(), generation)), "", after, limit)
                .await
        })
        .await
    }

    /// Waits until the view has folded an event of a type that it handles. Put a timeout around it.
    pub async fn seen(&self, event: EventId) -> Result<(), Error> {
        let shared = &self.service.shared;
        loop {
            let folded = shared.view_advanced.notified();
            let marks = shared
                .database
                .read::<BTreeSet<EventId>>(&Key::view_marks(
                    self.name,
                    self.generation().await?,
                    event,
                ))
                .await?;
            if marks.is_some_and(|marks| marks.contains(&event)) {
                return Ok(());
            } else if shared.lifecycle.killed.is_cancelled() {
                return Err(Error::Stopped);
            }
            let _ = tokio::time::timeout(VIEW_POLL, folded).await;
        }
    }
}
