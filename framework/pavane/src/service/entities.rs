//! Reads entities from outside any handler.

use pavane_protocol::Version;

use super::Service;
use crate::handles::database::Database;
use crate::model::value;
use crate::record::key::{Key, Scope};
use crate::store::Record;
use crate::{Entity, Error, Failure, partner};

/// How many entities are read in one statement.
const READ_AT_ONCE: usize = 1024;

/// An entity as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versioned<T> {
    /// Its key.
    pub key: String,
    /// Its state.
    pub value: T,
    /// It rises with each change, and never repeats, even after a delete.
    pub version: Version,
}

impl Service {
    /// Reads an entity.
    ///
    /// # Errors
    ///
    /// - [`Error::Store`] if the database is down, or has been catching up after a failover for 5
    ///   s.
    /// - [`Error::Failed`] if the stored entity does not fit `T`, and [`Error::Damaged`] if it is
    ///   damaged. [`Self::repair`] replaces such an entity.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// let open = |account: &mut One<Account>, _: &mut Context| {
    ///     account.set(Account { points: 5 });
    ///     Ok(())
    /// };
    /// orders.update("ann", open).await?;
    ///
    /// let ann = orders.get::<Account>("ann").await?.expect("it was opened");
    /// assert_eq!(ann.value.points, 5);
    /// assert!(orders.get::<Account>("bob").await?.is_none());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn get<T: Entity>(&self, key: &str) -> Result<Option<Versioned<T>>, Error> {
        get(&self.replica.database, &None, key).await
    }

    /// Reads up to `limit` entities of a type, in the order of their keys.
    ///
    /// To get the next page, pass the last key as `after`. The pages are not one snapshot. It fails
    /// as [`Self::get`] does.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// # let open = |account: &mut One<Account>, _: &mut Context| {
    /// #     account.set(Account { points: 5 });
    /// #     Ok(())
    /// # };
    /// for customer in ["ann", "bob", "cy"] {
    ///     orders.update(customer, open).await?;
    /// }
    ///
    /// let first_page = orders.list::<Account>(None, 2).await?;
    /// assert_eq!(first_page[1].key, "bob");
    /// let second_page = orders.list::<Account>(Some("bob"), 2).await?;
    /// assert_eq!(second_page[0].key, "cy");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn list<T: Entity>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        list(&self.replica.database, &None, "", after, limit).await
    }

    /// As [`Self::list`], for the entities whose keys were made by [`partner`] from `key`. Each key
    /// in the result is the partner's alone.
    pub async fn partners<T: Entity>(
        &self,
        key: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Versioned<T>>, Error> {
        list(
            &self.replica.database,
            &None,
            &partner(key, ""),
            after,
            limit,
        )
        .await
    }
}

pub(super) async fn get<T: Entity>(
    database: &Database,
    scope: &Scope,
    key: &str,
) -> Result<Option<Versioned<T>>, Error> {
    let stored_key = Key::entity(scope, T::NAME, key)?;
    match database.lookup_verified(&[stored_key]).await?.first() {
        Some(record) => Ok(Some(decode(key.to_owned(), record)?)),
        None => Ok(None),
    }
}

/// Lists the entities whose keys start with `prefix`. `after`, and the keys in the result, lack it.
pub(super) async fn list<T: Entity>(
    database: &Database,
    scope: &Scope,
    prefix: &str,
    after: Option<&str>,
    limit: usize,
) -> Result<Vec<Versioned<T>>, Error> {
    let all = Key::entities(scope, T::NAME, prefix);
    let mut from = match after {
        Some(after) => Key::entities(scope, T::NAME, &format!("{prefix}{after}")).successor(),
        None => all.clone(),
    };
    database.confirm_verified().await?;
    let mut session = database.read_session().await?;

    let mut entities = Vec::new();
    while entities.len() < limit {
        let count = READ_AT_ONCE.min(limit - entities.len());
        let page = session.scan(&from, &all.prefix_end(), count).await?;
        let Some(last) = page.last() else {
            break;
        };
        from = last.key.successor();
        for record in &page {
            let key = String::from_utf8_lossy(&record.key.0[all.0.len()..]);
            entities.push(decode(key.into_owned(), record)?);
        }
    }
    Ok(entities)
}

fn decode<T: Entity>(key: String, record: &Record) -> Result<Versioned<T>, Error> {
    let (value, _) = value::entity::decode(&key, &record.value)
        .map_err(|error| Failure::from(error).into_error())?;
    Ok(Versioned {
        key,
        value,
        version: record.version,
    })
}
