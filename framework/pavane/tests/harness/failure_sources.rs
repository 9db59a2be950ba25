//! A `Failure` keeps the error that it was made from, also inside other error types.

use std::error::Error;
use std::io;

use pavane::Failure;
use pavane::dynamic::EventDefinition;
use pavane::prelude::*;
use pavane::protocol::{Json, Payload};

fn read_ledger() -> Result<()> {
    Err(io::Error::new(
        io::ErrorKind::TimedOut,
        "the ledger is slow",
    ))?
}

fn io_kind(error: Option<&(dyn Error + 'static)>) -> Option<io::ErrorKind> {
    Some(error?.downcast_ref::<io::Error>()?.kind())
}

#[test]
fn a_failure_goes_into_anyhow_with_its_source() {
    fn import() -> anyhow::Result<()> {
        Ok(read_ledger()?)
    }

    let error = import().unwrap_err();
    assert_eq!(error.to_string(), "the ledger is slow");
    assert_eq!(io_kind(error.source()), Some(io::ErrorKind::TimedOut));
}

#[test]
fn a_failure_goes_into_either_kind_of_box_with_its_source() {
    fn local() -> Result<(), Box<dyn Error>> {
        Ok(read_ledger()?)
    }
    fn shared() -> Result<(), Box<dyn Error + Send + Sync>> {
        read_ledger().map_err(Failure::into_boxed_error)
    }

    assert_eq!(
        io_kind(local().unwrap_err().source()),
        Some(io::ErrorKind::TimedOut)
    );
    assert_eq!(
        io_kind(shared().unwrap_err().source()),
        Some(io::ErrorKind::TimedOut)
    );
}

#[test]
fn a_failure_is_a_source_for_thiserror_and_comes_back() {
    #[derive(Debug, thiserror::Error)]
    enum ImportError {
        #[error("the import failed")]
        Ledger(#[from] Failure),
    }
    fn import() -> Result<(), ImportError> {
        Ok(read_ledger()?)
    }

    let error = import().unwrap_err();
    assert_eq!(io_kind(error.source()), Some(io::ErrorKind::TimedOut));
    assert_eq!(
        Failure::from(error).to_string(),
        "the import failed: the ledger is slow"
    );
}

#[test]
fn text_and_anyhow_errors_still_become_failures() {
    assert_eq!(Failure::from("plain text").to_string(), "plain text");

    let failure = Failure::from(anyhow::anyhow!("inner").context("outer"));
    assert_eq!(failure.to_string(), "outer: inner");
    assert!(!failure.is_fatal());
}

#[test]
fn a_fatal_failure_of_an_upcast_stays_fatal() {
    #[derive(Event, Serialize, Deserialize)]
    #[event("ledger.read", version = 2, upcast = refuse)]
    struct LedgerRead;

    fn refuse(_from: u32, _body: &mut serde_json::Value) -> Result<()> {
        fatal("version 1 cannot be converted")
    }

    let old = Payload::new(LedgerRead::NAME, Json("null".into()));
    let failure = Failure::from(EventDefinition::of::<LedgerRead>().check(&old).unwrap_err());
    assert_eq!(failure.to_string(), "version 1 cannot be converted");
    assert!(failure.is_fatal());
}
