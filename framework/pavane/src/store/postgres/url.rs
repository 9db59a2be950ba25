//! Reads `DATABASE_URL`. It may hold a password, so no error quotes it or keeps the parser's error.

use sqlx::postgres::{PgConnectOptions, PgSslMode};

use crate::model::error::{Error, ErrorKind};

const TRUST_SYSTEM: &str = "sslrootcert=system";

/// What the URL leaves out may come from the `PG` variables and the password file.
pub(super) fn parse(url: &str) -> Result<PgConnectOptions, Error> {
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let mut parameters: Vec<&str> = query
        .split('&')
        .filter(|parameter| !parameter.is_empty())
        .collect();
    if names_several_hosts(address, &parameters) {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            "DATABASE_URL names several hosts: give it one address that follows the primary, such \
             as your provider's writer endpoint or a proxy",
        ));
    }

    // The driver trusts the system's certificates anyway, and would take "system" for a file's
    // name.
    let trusts_system = parameters.contains(&TRUST_SYSTEM);
    parameters.retain(|&parameter| parameter != TRUST_SYSTEM);

    let url = format!("{address}?{}", parameters.join("&"));
    let Ok(mut options) = url.parse::<PgConnectOptions>() else {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            "DATABASE_URL cannot be read as a database's URL",
        ));
    };
    if trusts_system {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    // PgBouncer refuses this parameter, and since PostgreSQL 12 the default gives the same digits.
    Ok(options.extra_float_digits(None))
}

/// `address` is the URL up to its parameters.
fn names_several_hosts(address: &str, parameters: &[&str]) -> bool {
    let after_user = match address.rsplit_once('@').or(address.split_once("://")) {
        Some((_, rest)) => rest,
        None => "",
    };
    let hosts = after_user.split('/').next().unwrap_or_default();

    let is_host_list = |parameter: &&str| parameter.starts_with("host=") && parameter.contains(',');
    hosts.contains(',') || parameters.iter().any(is_host_list)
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
