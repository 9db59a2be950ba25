//! A handler's copies of its entities.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use pavane_protocol::{EmittingEntity, Name, Version};

use super::failure::Severity;
use crate::model::value::entity::{self, UnknownFields};
use crate::record::key::Key;
use crate::{Call, Context, Entity, Error, Failure, Result};

/// The key of the state that entity `key` keeps for one partner, such as the stock that one order holds.
///
/// Each partner's state is an entity of its own, so a busy entity does not grow. List them with
/// [`Service::partners`](crate::Service::partners). Each part may be as long as any key.
pub fn partner(key: &str, partner: &str) -> String {
    format!("{}{key}{partner}", Key::pair_prefix(key))
}

/// One entity, which may not exist. It dereferences to an `Option`.
#[derive(Debug)]
pub struct One<T> {
    name: Name,
    key: Key,
    stored: Option<(Version, Bytes)>,
    unknown: UnknownFields,
    value: Option<T>,
    touched: bool,
}

impl<T> Deref for One<T> {
    type Target = Option<T>;

    fn deref(&self) -> &Option<T> {
        &self.value
    }
}

impl<T> DerefMut for One<T> {
    fn deref_mut(&mut self) -> &mut Option<T> {
        self.touched = true;
        &mut self.value
    }
}

impl<T: Entity> One<T> {
    /// An entity outside any store, for calling a handler in a unit test.
    pub fn new(key: &str, value: Option<T>) -> Self {
        Self {
            name: key.into(),
            key: Key::default(),
            stored: None,
            unknown: Default::default(),
            value,
            touched: false,
        }
    }

    /// Its key.
    pub fn key(&self) -> &str {
        &self.name
    }

    /// The version that was read, if it existed.
    pub fn version(&self) -> Option<Version> {
        self.stored.as_ref().map(|&(version, _)| version)
    }

    /// Creates or replaces it.
    pub fn set(&mut self, value: T) {
        **self = Some(value);
    }

    /// Deletes it.
    pub fn delete(&mut self) {
        **self = None;
    }

    /// The entity, created first if need be.
    pub fn or_default(&mut self) -> &mut T
    where
        T: Default,
    {
        self.get_or_insert_default()
    }

    /// The entity, which must exist: if it does not, the work is parked.
    pub fn existing(&mut self) -> Result<&mut T> {
        self.touched = true;
        self.value
            .as_mut()
            .ok_or_else(|| Failure::fatal(format_args!("there is no {} {:?}", T::NAME, self.name)))
    }

    #[doc(hidden)]
    pub fn choose(call: &Call, keys: &mut Vec<Key>, name: impl AsRef<str>) -> Result<(Name, Key)> {
        let key = call.entity_key(T::NAME, name.as_ref())?;
        keys.push(key.clone());
        Ok((name.as_ref().into(), key))
    }

    #[doc(hidden)]
    pub fn open(cx: &mut Context, (name, key): (Name, Key)) -> Result<Self> {
        let twice = || {
            Failure::fatal(format_args!(
                "two parameters name the {} {name:?}: take both in one `Many`",
                T::NAME
            ))
        };
        let stored = cx.loaded.remove(&key).ok_or_else(twice)?;
        let (value, unknown) = stored
            .as_ref()
            .map(|(_, bytes)| entity::decode(&name, bytes))
            .transpose()?
            .unzip();
        Ok(Self {
            name,
            key,
            stored,
            unknown: unknown.unwrap_or_default(),
            value,
            touched: false,
        })
    }

    /// Opens an entity that cannot be read, as if it did not exist. Closing it replaces what is stored.
    pub(crate) fn open_unreadable(cx: &mut Context, name: Name, key: Key) -> Result<Self> {
        let Some((version, bytes)) = cx.loaded.remove(&key).flatten() else {
            return Err(Error::NotFound(format!("there is no {} {name:?}", T::NAME)).into());
        };
        match entity::decode::<T>(&name, &bytes).map_err(Failure::from) {
            Ok(_) => Err(Error::Conflict(format!(
                "the {} {name:?} can be read, and needs no repair",
                T::NAME
            ))
            .into()),
            Err(failure) if failure.severity == Severity::Newer => Err(failure),
            Err(_) => {
                // The damage may lie in the checksum alone, so not even an equal value counts as unchanged.
                let stored = Some((version, Bytes::new()));
                Ok(Self {
                    name,
                    key,
                    stored,
                    unknown: UnknownFields::default(),
                    value: None,
                    touched: true,
                })
            }
        }
    }

    #[doc(hidden)]
    pub fn close(self, cx: &mut Context) -> Result<()> {
        if self.touched {
            let value = self
                .value
                .as_ref()
                .map(|value| entity::encode(value, &self.unknown))
                .transpose()?;
            if value.as_deref().map(entity::content)
                != self
                    .stored
                    .as_ref()
                    .map(|(_, bytes)| entity::content(bytes))
            {
                let emitter = EmittingEntity {
                    entity: T::NAME.into(),
                    key: self.name,
                    version: Version::default(),
                };
                cx.effects
                    .get_mut()
                    .written
                    .push((self.key.clone(), emitter));
                cx.effects.get_mut().writes.insert(self.key, value);
            }
        }
        Ok(())
    }
}

/// Several entities of one type, by key. Index it to get each as a [`One`].
///
/// Indexing by a key that `#[keys(..)]` did not name panics, since "not loaded" must not pass for "does not exist".
#[derive(Debug)]
pub struct Many<T>(BTreeMap<Name, One<T>>);

impl<T: Entity> Many<T> {
    /// Each entity that was asked for, in key order.
    pub fn iter(&self) -> impl Iterator<Item = &One<T>> {
        self.0.values()
    }

    /// Each entity that was asked for, in key order, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut One<T>> {
        self.0.values_mut()
    }

    #[doc(hidden)]
    pub fn choose(
        call: &Call,
        keys: &mut Vec<Key>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<BTreeMap<Name, Key>> {
        names
            .into_iter()
            .map(|name| One::<T>::choose(call, keys, name))
            .collect()
    }

    #[doc(hidden)]
    pub fn open(cx: &mut Context, chosen: BTreeMap<Name, Key>) -> Result<Self> {
        chosen
            .into_iter()
            .map(|chosen| One::open(cx, chosen))
            .collect()
    }

    #[doc(hidden)]
    pub fn close(self, cx: &mut Context) -> Result<()> {
        self.0.into_values().try_for_each(|entity| entity.close(cx))
    }
}

impl<T> FromIterator<One<T>> for Many<T> {
    fn from_iter<I: IntoIterator<Item = One<T>>>(entities: I) -> Self {
        Self(
            entities
                .into_iter()
                .map(|entity| (entity.name.clone(), entity))
                .collect(),
        )
    }
}

fn not_asked_for(key: &str) -> ! {
    panic!("the key {key:?} is not among those that `#[keys(..)]` names")
}

impl<T, K: AsRef<str>> std::ops::Index<K> for Many<T> {
    type Output = One<T>;

    fn index(&self, key: K) -> &One<T> {
        self.0
            .get(key.as_ref())
            .unwrap_or_else(|| not_asked_for(key.as_ref()))
    }
}

impl<T, K: AsRef<str>> std::ops::IndexMut<K> for Many<T> {
    fn index_mut(&mut self, key: K) -> &mut One<T> {
        self.0
            .get_mut(key.as_ref())
            .unwrap_or_else(|| not_asked_for(key.as_ref()))
    }
}
