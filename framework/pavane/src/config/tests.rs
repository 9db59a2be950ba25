//! Reads settings from variables and validates them, as a start does.

use super::*;
use crate::model::error::Error;

fn read(name: &str, value: &str) -> Result<Config, Error> {
    let config = Config::from_variables([(name.into(), value.into())])?;
    config.check()?;
    Ok(config)
}

#[test]
fn a_wrong_setting_is_refused_by_name() {
    let wrong = [
        ("PAVANE_HORIZON", "soon"),
        ("PAVANE_HORIZON", "1h"),
        ("PAVANE_DRAIN", "5M"),
        ("PAVANE_JORNAL", "off"),
        ("PAVANE_JOURNAL", "maybe"),
        ("PAVANE_NAMESPACE", "a.b"),
        ("PAVANE_STREAM_REPLICAS", "7"),
        ("PAVANE_STREAM_RETENTION", "1h"),
        ("PAVANE_STREAM_MAX_BYTES", "lots"),
        ("PAVANE_DATABASE_CONNECTIONS", "0"),
        ("PAVANE_MAX_OUTBOX", "-1"),
        ("NATS_USER", "orders"),
        ("PAVANE_HTTP_MAX_CONNECTIONS", "0"),
        ("PAVANE_HTTP_READ_TIMEOUT", "0s"),
    ];
    for (name, value) in wrong {
        let error = read(name, value)
            .err()
            .unwrap_or_else(|| panic!("{name}={value} was accepted"));
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[test]
fn a_setting_that_is_set_but_empty_is_refused() {
    let names = [
        "DATABASE_URL",
        "NATS_URL",
        "NATS_CREDS",
        "PAVANE_DATA",
        "PAVANE_HORIZON",
        "PAVANE_TRACKER_TOKEN",
    ];
    for name in names {
        assert_eq!(read(name, "").err(), Some(empty_setting(name)));
        assert_eq!(read(name, " \r\n").err(), Some(empty_setting(name)));
    }
    let from_a_flag = Config {
        database_url: Some(String::new()),
        ..Config::default()
    };
    assert_eq!(from_a_flag.check(), Err(empty_setting("DATABASE_URL")));
}

#[test]
fn other_programs_variables_may_be_empty() {
    for name in ["HTTP_PROXY", "NATS_CONTEXT", "PAVANE_SERVICE_HOST"] {
        assert!(read(name, "").is_ok(), "{name}");
    }
}

#[test]
fn case_and_spacing_do_not_matter() {
    assert!(!read("PAVANE_JOURNAL", " Off\r\n").unwrap().journal);
    assert_eq!(
        read("PAVANE_DRAIN", "5 S").unwrap().drain,
        Duration::from_secs(5)
    );
    for size in ["67108864", "64MiB", " 64 mib"] {
        assert_eq!(
            read("PAVANE_STREAM_MAX_BYTES", size)
                .unwrap()
                .stream_max_bytes,
            Some(64 << 20)
        );
    }
}

#[test]
fn debug_output_holds_no_credentials() {
    let config = read("NATS_URL", "nats://orders:hunter2@localhost:4333").unwrap();
    assert_eq!(
        format!("{:?}", config.nats),
        r#"Nats { servers: "localhost:4333", .. }"#
    );
}
