//! Names a PostgreSQL schema in SQL the way that the store does.

use crate::model::error::Error;
use crate::store::postgres::{quoted, search_path};

/// A PostgreSQL schema, for a tool that keeps tables of its own beside a service's store.
///
/// ```
/// let schema = pavane::admin::PostgresSchema::new("night \"shift\"")?;
///
/// assert_eq!(schema.quoted(), r#""night ""shift""""#);
/// assert_eq!(schema.search_path(), r#""night ""shift""", public"#);
/// # Ok::<(), pavane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PostgresSchema {
    quoted: String,
}

impl PostgresSchema {
    /// It fails unless the name is 1 to 63 bytes of text.
    pub fn new(name: &str) -> Result<Self, Error> {
        Ok(Self {
            quoted: quoted(name)?,
        })
    }

    /// Its name as an SQL identifier, which is safe to write into a statement.
    pub fn quoted(&self) -> &str {
        &self.quoted
    }

    /// The `search_path` under which the service's handlers and views run their SQL.
    ///
    /// Set it with `SET LOCAL` in each transaction. Behind a connection pooler, no setting
    /// outlasts a transaction.
    pub fn search_path(&self) -> String {
        search_path(&self.quoted)
    }
}
