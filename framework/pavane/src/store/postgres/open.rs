//! Checks at a start that a service can run on its database, and brings its tables up to date.

use std::io;

use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};
use tokio::time::timeout;

use super::pooler::{self, Pooling};
use super::schema::{MIGRATIONS, migrate};
use crate::Error;
use crate::ErrorKind;
use crate::store::sql_error::at_start;
use crate::store::watchdog::silence;
use crate::store::{ANSWER_TIMEOUT, Location, sql};

/// What a store learns of its database before it runs.
pub(super) struct Findings {
    pub pooling: Pooling,
    pub location: Location,
}

/// It uses connections of its own, since a pool would hide the cause of a failure to connect behind its timeout.
pub(super) async fn inspect(
    options: &PgConnectOptions,
    name: &str,
    schema: &str,
) -> Result<Findings, Error> {
    let limit = 2 * ANSWER_TIMEOUT;
    let silent = |_| Error::new(ErrorKind::StoreUnavailable, silence(limit));
    let pooling = timeout(limit, pooler::probe(options))
        .await
        .map_err(silent)?;
    let pooling = pooling.map_err(|error| cannot_connect(error, options))?;
    if pooling == Pooling::TransactionWithoutStatements {
        return Err(Error::new(
            ErrorKind::UnsuitableServer,
            "the database is behind a pooler in transaction mode that does not keep prepared statements. Use PgBouncer \
             1.21 or later with `max_prepared_statements` at 200, leave the driver's statement cache on, or use \
             session mode",
        ));
    }
    let location = timeout(limit, prepare(options, name, schema))
        .await
        .map_err(silent)??;
    Ok(Findings { pooling, location })
}

fn cannot_connect(error: sqlx::Error, options: &PgConnectOptions) -> Error {
    let is_local = options.get_socket().is_some() || options.get_host().starts_with('/');
    let is_about_tls = match &error {
        sqlx::Error::Tls(_) => true,
        sqlx::Error::Io(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
            ) =>
        {
            !is_local
        }
        sqlx::Error::Io(error) => error
            .get_ref()
            .is_some_and(|cause| cause.is::<rustls::Error>()),
        _ => false,
    };
    if !is_about_tls {
        return at_start(error);
    }
    Error::new(
        ErrorKind::UnsuitableServer,
        format!(
            "TLS to the database failed: {error}. Check `sslmode`, and the files that `sslrootcert`, `sslcert` and `sslkey` name"
        ),
    )
}

async fn prepare(options: &PgConnectOptions, name: &str, schema: &str) -> Result<Location, Error> {
    let mut connection = PgConnection::connect_with(options)
        .await
        .map_err(at_start)?;
    sql::check_format(
        migrate(&mut connection, name, schema)
            .await
            .map_err(at_start)?,
        MIGRATIONS.len(),
    )?;
    check_rights(&mut connection, schema).await?;
    let location = location(&mut connection, options, name, schema)
        .await
        .map_err(at_start)?;
    connection.close().await.map_err(at_start)?;
    Ok(location)
}

async fn check_rights(connection: &mut PgConnection, schema: &str) -> Result<(), Error> {
    let query = "SELECT string_agg(DISTINCT privilege, ', ') \
                 FROM unnest(ARRAY['pavane_record', 'pavane_log']) name, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege \
                 WHERE NOT has_table_privilege($1 || '.' || name, privilege)";
    let missing: Option<String> = sqlx::query_scalar(query)
        .bind(schema)
        .fetch_one(connection)
        .await
        .map_err(at_start)?;
    match missing {
        Some(missing) => Err(Error::new(
            ErrorKind::UnsuitableServer,
            format!(
                "the database's user lacks rights to Pavane's tables: GRANT {missing} ON ALL TABLES IN SCHEMA {schema} to it"
            ),
        )),
        None => Ok(()),
    }
}

async fn location(
    connection: &mut PgConnection,
    options: &PgConnectOptions,
    name: &str,
    schema: &str,
) -> sqlx::Result<Location> {
    let query = "SELECT datname::text, concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), oid, $1::regclass::oid) \
                 FROM pg_database WHERE datname = current_database()";
    let (database, fingerprint): (String, String) = sqlx::query_as(query)
        .bind(format!("{schema}.pavane_format"))
        .fetch_one(connection)
        .await?;
    let host = options
        .get_socket()
        .map_or(options.get_host().to_lowercase(), |socket| {
            socket.display().to_string()
        });
    Ok(Location {
        address: format!("{host}:{}/{database}, schema {name}", options.get_port()),
        fingerprint,
    })
}
