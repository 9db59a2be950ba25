//! A handler's copies of its entities.
//!
//! Generated code takes each through three stages. `choose` names the keys to load, `open` decodes
//! what was loaded, and `close` records what has changed.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use bytes::Bytes;
use pavane_protocol::{EmittingEntity, Name, Version};

use super::call::Call;
use super::context::Context;
use super::failure::{Failure, Severity};
use super::outcome::Result;
use crate::model::error::Error;
use crate::model::event::Entity;
use crate::model::value::entity::{self, UnknownFields};
use crate::record::key::Key;

/// The key of the state that entity `key` keeps for one partner, such as the stock that one order
/// holds.
///
/// Each partner's state is an entity of its own, so a busy entity does not grow. List them with
/// [`Service::partners`](crate::Service::partners). Each part may be as long as any key.
pub fn partner(key: &str, partner: &str) -> String {
    format!("{}{key}{partner}", Key::pair_prefix(key))
}

/// One entity, which may not exist. It dereferences to an `Option`.
///
/// A handler takes it as `#[key(expression)] &mut One<T>`. What the handler changes is written in
/// the same commit as its other work, and only if the handler succeeds.
///
/// The work is parked if the key is empty or too long, if the stored value does not fit `T`, or if
/// the new value is over 4 MiB or would not read back from its JSON as the same value.
///
/// ```
/// # use pavane::prelude::*;
/// #[derive(Default, Entity, Serialize, Deserialize)]
/// #[entity("account")]
/// struct Account {
///     cents: u64,
/// }
///
/// let account = One::new("ann", Some(Account { cents: 500 }));
/// assert_eq!(account.key(), "ann");
/// assert_eq!(account.as_ref().map(|account| account.cents), Some(500));
/// ```
#[derive(Debug)]
pub struct One<T> {
    /// The key as the user knows it.
    name: Name,
    /// The key of its record in the store.
    key: Key,
    /// The record as it was read.
    stored: Option<(Version, Bytes)>,
    unknown: UnknownFields,
    value: Option<T>,
    /// Whether the handler had mutable access. If not, the value need not be encoded and compared.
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
            value,
            ..Self::absent(key.into(), Key::default())
        }
    }

    fn absent(name: Name, key: Key) -> Self {
        Self {
            name,
            key,
            stored: None,
            unknown: UnknownFields::default(),
            value: None,
            touched: false,
        }
    }

    /// Its key.
    pub fn key(&self) -> &str {
        &self.name
    }

    /// The version that was read, if the entity existed. One that [`Self::new`] made has none.
    pub fn version(&self) -> Option<Version> {
        self.stored.as_ref().map(|&(version, _)| version)
    }

    /// Creates or replaces the entity.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
    /// # #[entity("account")]
    /// # struct Account { cents: u64 }
    /// let mut account = One::new("ann", None);
    /// account.set(Account { cents: 500 });
    /// assert!(account.is_some());
    /// ```
    pub fn set(&mut self, value: T) {
        **self = Some(value);
    }

    /// Deletes the entity. Deleting one that does not exist does nothing.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
    /// # #[entity("account")]
    /// # struct Account { cents: u64 }
    /// let mut account = One::new("ann", Some(Account { cents: 0 }));
    /// account.delete();
    /// assert!(account.is_none());
    /// ```
    pub fn delete(&mut self) {
        **self = None;
    }

    /// The entity, which is first created with its default value if it does not exist.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
    /// # #[entity("account")]
    /// # struct Account { cents: u64 }
    /// let mut account = One::<Account>::new("ann", None);
    /// assert_eq!(account.or_default().cents, 0);
    /// assert!(account.is_some());
    /// ```
    pub fn or_default(&mut self) -> &mut T
    where
        T: Default,
    {
        self.get_or_insert_default()
    }

    /// The entity, which must exist. If it does not, this fails, and `?` parks the work.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
    /// # #[entity("account")]
    /// # struct Account { cents: u64 }
    /// let mut account = One::<Account>::new("ann", None);
    /// let failure = account.existing().unwrap_err();
    /// assert_eq!(failure.to_string(), r#"there is no account "ann""#);
    /// ```
    pub fn existing(&mut self) -> Result<&mut T> {
        self.touched = true;
        match &mut self.value {
            Some(value) => Ok(value),
            None => Err(Failure::fatal(format_args!(
                "there is no {} {:?}",
                T::NAME,
                self.name
            ))),
        }
    }

    /// Adds the entity's record to the `keys` that are to be loaded.
    #[doc(hidden)]
    pub fn choose(call: &Call, keys: &mut Vec<Key>, name: impl AsRef<str>) -> Result<(Name, Key)> {
        let key = call.entity_key(T::NAME, name.as_ref())?;
        keys.push(key.clone());
        Ok((name.as_ref().into(), key))
    }

    /// Takes the entity out of the context, so that no second parameter can hold a copy of it.
    #[doc(hidden)]
    pub fn open(cx: &mut Context, (name, key): (Name, Key)) -> Result<Self> {
        let Some(stored) = cx.loaded.remove(&key) else {
            return Err(Failure::fatal(format_args!(
                "two parameters name the {} {name:?}: take both in one `Many`",
                T::NAME
            )));
        };

        let mut opened = Self::absent(name, key);
        if let Some((_, bytes)) = &stored {
            let (value, unknown) = entity::decode(&opened.name, bytes)?;
            opened.value = Some(value);
            opened.unknown = unknown;
        }
        opened.stored = stored;
        Ok(opened)
    }

    /// Opens an entity that cannot be read, as if it did not exist. Closing it replaces what is
    /// stored.
    pub(crate) fn open_unreadable(cx: &mut Context, name: Name, key: Key) -> Result<Self> {
        let Some((version, bytes)) = cx.loaded.remove(&key).flatten() else {
            return Err(Error::NotFound(format!("there is no {} {name:?}", T::NAME)).into());
        };
        let Err(error) = entity::decode::<T>(&name, &bytes) else {
            let problem = format!("the {} {name:?} can be read, and needs no repair", T::NAME);
            return Err(Error::Conflict(problem).into());
        };
        let failure = Failure::from(error);
        if failure.severity == Severity::Newer {
            return Err(failure);
        }

        // The damage may lie in the checksum alone, so not even an equal value may count as
        // unchanged. No value equals the empty bytes.
        Ok(Self {
            stored: Some((version, Bytes::new())),
            touched: true,
            ..Self::absent(name, key)
        })
    }

    /// Records the entity's new value in the context, unless it is the one that was read.
    #[doc(hidden)]
    pub fn close(self, cx: &mut Context) -> Result<()> {
        if !self.touched {
            return Ok(());
        }
        let encoded = match &self.value {
            Some(value) => Some(entity::encode(value, &self.unknown)?),
            None => None,
        };
        let before = self
            .stored
            .as_ref()
            .map(|(_, bytes)| entity::content(bytes));
        let after = encoded.as_deref().map(entity::content);
        if before == after {
            return Ok(());
        }

        // The version is not known until the turn writes the record.
        let emitter = EmittingEntity {
            entity: T::NAME.into(),
            key: self.name,
            version: Version::default(),
        };
        let effects = cx.effects.get_mut();
        effects.written.push((self.key.clone(), emitter));
        effects.writes.insert(self.key, encoded);
        Ok(())
    }
}

/// Several entities of one type, by key. Index it to get each as a [`One`].
///
/// A handler takes it as `#[keys(expression)] &mut Many<T>`, and a unit test collects it from
/// `One`s. Each entity can fail as a [`One`] does.
///
/// Indexing by a key that `#[keys(..)]` did not name panics, since "not loaded" must not pass for
/// "does not exist". In a handler, that is a failed attempt.
///
/// ```
/// # use pavane::prelude::*;
/// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
/// # #[entity("account")]
/// # struct Account { cents: u64 }
/// let mut accounts: Many<Account> = [One::new("ann", None), One::new("bob", None)]
///     .into_iter()
///     .collect();
///
/// accounts["ann"].set(Account { cents: 500 });
/// assert!(accounts["ann"].is_some());
/// assert!(accounts["bob"].is_none());
/// ```
#[derive(Debug)]
pub struct Many<T>(BTreeMap<Name, One<T>>);

impl<T: Entity> Many<T> {
    /// Each entity that was asked for, in key order, whether it exists or not.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
    /// # #[entity("account")]
    /// # struct Account { cents: u64 }
    /// let accounts = Many::<Account>::from_iter([One::new("bob", None), One::new("ann", None)]);
    /// let keys: Vec<&str> = accounts.iter().map(One::key).collect();
    /// assert_eq!(keys, ["ann", "bob"]);
    /// ```
    pub fn iter(&self) -> impl Iterator<Item = &One<T>> {
        self.0.values()
    }

    /// Each entity that was asked for, in key order, to change.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, Default, Entity, Serialize, Deserialize)]
    /// # #[entity("account")]
    /// # struct Account { cents: u64 }
    /// let mut accounts = Many::from_iter([One::new("ann", None), One::new("bob", None)]);
    /// for account in accounts.iter_mut() {
    ///     account.set(Account { cents: 100 });
    /// }
    /// assert!(accounts["bob"].is_some());
    /// ```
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
        for entity in self.0.into_values() {
            entity.close(cx)?;
        }
        Ok(())
    }
}

impl<T> FromIterator<One<T>> for Many<T> {
    fn from_iter<I: IntoIterator<Item = One<T>>>(entities: I) -> Self {
        let by_key = entities
            .into_iter()
            .map(|entity| (entity.name.clone(), entity));
        Self(by_key.collect())
    }
}

fn not_asked_for(key: &str) -> ! {
    panic!("the key {key:?} is not among those that `#[keys(..)]` names")
}

impl<T, K: AsRef<str>> Index<K> for Many<T> {
    type Output = One<T>;

    fn index(&self, key: K) -> &One<T> {
        let key = key.as_ref();
        self.0.get(key).unwrap_or_else(|| not_asked_for(key))
    }
}

impl<T, K: AsRef<str>> IndexMut<K> for Many<T> {
    fn index_mut(&mut self, key: K) -> &mut One<T> {
        let key = key.as_ref();
        self.0.get_mut(key).unwrap_or_else(|| not_asked_for(key))
    }
}
