//! Reads `DATABASE_URL`. It may hold a password, so no message quotes it.

use sqlx::postgres::{PgConnectOptions, PgSslMode};

use crate::Error;
use crate::ErrorKind;

/// The server's name and the user's password may also come from the `PG` variables and the password file.
pub(super) fn parse(url: &str) -> Result<PgConnectOptions, Error> {
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let mut parameters = Vec::from_iter(query.split('&').filter(|parameter| !parameter.is_empty()));

    let after_user = address
        .rsplit_once('@')
        .or(address.split_once("://"))
        .map_or("", |(_, rest)| rest);
    let hosts = after_user.split('/').next().unwrap_or_default();
    let mut host_lists = parameters
        .iter()
        .filter_map(|parameter| parameter.strip_prefix("host="))
        .chain([hosts]);
    if host_lists.any(|hosts| hosts.contains(',')) {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            "DATABASE_URL names several hosts: give it one address that follows the primary, such as your provider's \
             writer endpoint or a proxy",
        ));
    }

    // The driver trusts the system's certificates anyway, and would take this word for a file's name.
    let trusts_system = parameters.contains(&"sslrootcert=system");
    parameters.retain(|&parameter| parameter != "sslrootcert=system");
    let url = format!("{address}?{}", parameters.join("&"));
    let garbled = |_| {
        Error::new(
            ErrorKind::InvalidSetting,
            "DATABASE_URL cannot be read as a database's URL",
        )
    };
    let mut options: PgConnectOptions = url.parse().map_err(garbled)?;
    if trusts_system {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    // PgBouncer refuses this parameter, and since PostgreSQL 12 the default gives the same digits.
    Ok(options.extra_float_digits(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_certificates_mean_a_full_check() {
        let options =
            parse("postgres://app@db.example/shop?sslrootcert=system&application_name=till")
                .unwrap();
        assert!(matches!(options.get_ssl_mode(), PgSslMode::VerifyFull));
        assert_eq!(options.get_application_name(), Some("till"));
        assert!(!format!("{options:?}").contains("system"));
    }

    #[test]
    fn several_hosts_are_refused_with_what_to_write() {
        for url in [
            "postgres://app:hunter2@a:5432,b:5432/shop",
            "postgres://a,b/shop",
            "postgres:///shop?host=a,b",
        ] {
            let error = parse(url).unwrap_err().to_string();
            assert!(
                error.contains("one address") && !error.contains("hunter2"),
                "{error}"
            );
        }
        assert_eq!(
            parse("postgres://app:a,b@db/shop").unwrap().get_host(),
            "db"
        );
    }
}
