//! Checks at a start that a service can run on its database, and brings its tables up to date.

use std::io;

use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};

use super::pooler::{self, Pooling};
use super::schema::{LATEST_FORMAT, migrate};
use crate::model::error::{Error, ErrorKind};
use crate::store::sql_error::at_start;
use crate::store::watchdog::timed_out;
use crate::store::{ANSWER_TIMEOUT, Location, sql};

/// What a store learns of its database before it runs.
pub(super) struct Inspection {
    pub pooling: Pooling,
    pub location: Location,
}

/// Uses connections of its own, since a pool would hide why it cannot connect behind its timeout.
/// `schema` is the quoted form of `schema_name`.
pub(super) async fn inspect(
    options: &PgConnectOptions,
    schema_name: &str,
    schema: &str,
) -> Result<Inspection, Error> {
    let pooling = in_time(pooler::probe(options))
        .await?
        .map_err(|error| cannot_connect(error, options))?;
    if pooling == Pooling::TransactionWithoutStatements {
        return Err(Error::new(
            ErrorKind::UnsuitableServer,
            "the database is behind a pooler in transaction mode that does not keep prepared \
             statements. Use PgBouncer 1.21 or later with `max_prepared_statements` at 200, leave \
             the driver's statement cache on, or use session mode",
        ));
    }

    let location = in_time(prepare(options, schema_name, schema)).await??;
    Ok(Inspection { pooling, location })
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Error> {
    let limit = 2 * ANSWER_TIMEOUT;
    tokio::time::timeout(limit, work)
        .await
        .map_err(|_| timed_out(limit).into())
}

fn cannot_connect(error: sqlx::Error, options: &PgConnectOptions) -> Error {
    if !is_about_tls(&error, options) {
        return at_start(error);
    }
    let message = format!(
        "TLS to the database failed: {error}. Check `sslmode`, and the files that `sslrootcert`, \
         `sslcert` and `sslkey` name"
    );
    Error::new(ErrorKind::InvalidSetting, message).with_source(error)
}

fn is_about_tls(error: &sqlx::Error, options: &PgConnectOptions) -> bool {
    let error = match error {
        sqlx::Error::Tls(_) => return true,
        sqlx::Error::Io(error) => error,
        _ => return false,
    };
    match error.kind() {
        // The only files that a connection opens are its socket and those for TLS.
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
            let uses_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
            !uses_socket
        }
        _ => error
            .get_ref()
            .is_some_and(|cause| cause.is::<rustls::Error>()),
    }
}

async fn prepare(
    options: &PgConnectOptions,
    schema_name: &str,
    schema: &str,
) -> Result<Location, Error> {
    let mut connection = PgConnection::connect_with(options)
        .await
        .map_err(at_start)?;

    let format = migrate(&mut connection, schema_name, schema)
        .await
        .map_err(at_start)?;
    sql::check_format(format, LATEST_FORMAT)?;
    check_rights(&mut connection, schema).await?;
    let location = location(&mut connection, options, schema_name, schema)
        .await
        .map_err(at_start)?;

    connection.close().await.map_err(at_start)?;
    Ok(location)
}

async fn check_rights(connection: &mut PgConnection, schema: &str) -> Result<(), Error> {
    let query = "SELECT string_agg(DISTINCT privilege, ', ') \
                 FROM unnest(ARRAY['pavane_record', 'pavane_log']) name, \
                   unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege \
                 WHERE NOT has_table_privilege($1 || '.' || name, privilege)";
    let missing: Option<String> = sqlx::query_scalar(query)
        .bind(schema)
        .fetch_one(connection)
        .await
        .map_err(at_start)?;

    match missing {
        None => Ok(()),
        Some(missing) => Err(Error::new(
            ErrorKind::AccessDenied,
            format!(
                "the database's user lacks rights to Pavane's tables: GRANT {missing} ON ALL \
                 TABLES IN SCHEMA {schema} to it"
            ),
        )),
    }
}

/// The fingerprint is the time when the server started, and its ids of the database and of one of
/// Pavane's tables.
async fn location(
    connection: &mut PgConnection,
    options: &PgConnectOptions,
    schema_name: &str,
    schema: &str,
) -> sqlx::Result<Location> {
    let query = "SELECT datname::text, \
                   concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), oid, \
                     $1::regclass::oid) \
                 FROM pg_database WHERE datname = current_database()";
    let (database, fingerprint): (String, String) = sqlx::query_as(query)
        .bind(format!("{schema}.pavane_format"))
        .fetch_one(connection)
        .await?;

    let host = match options.get_socket() {
        Some(socket) => socket.display().to_string(),
        None => options.get_host().to_lowercase(),
    };
    let port = options.get_port();
    Ok(Location {
        address: format!("{host}:{port}/{database}, schema {schema_name}"),
        fingerprint,
    })
}
