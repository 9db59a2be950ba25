//! How values are written into the tables' blobs.
//!
//! Each blob is a [body](self::bodies) as release 0.1 wrote it, and then a
//! [trailer](pavane::protocol::stored) with the format's number and all that has been added since.
//! A tracker of that release ignores the trailer, so the two releases can share tables.

mod bodies;
#[cfg(test)]
mod tests;

use pavane::protocol::stored::{
    self, As, DecodeError, Envelope1, FieldReader, FieldWriter, Layout,
};
use pavane::protocol::{Contract, Envelope, Json, Manifest, TrackedSaga};
use pavane::{Error, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_with::FromInto;

use self::bodies::{Manifest1, ParkedItem1, Track1};
use crate::api::ParkedItem;

/// The tag of a run's discarded steps in its trailer.
const DISCARDED: u8 = 2;
/// The tag of the handlers' contracts in a manifest's trailer. They are JSON, so that they can
/// grow.
const CONTRACTS: u8 = 2;

/// A value that a table holds as a blob.
pub trait Stored: Sized {
    fn encode(self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, Error>;
}

impl<T> Stored for T
where
    Blob<T>: Layout,
{
    fn encode(self) -> Vec<u8> {
        stored::encode(&Blob(self))
    }

    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let Blob(value) = stored::decode(bytes).map_err(unreadable)?;
        Ok(value)
    }
}

fn unreadable(error: DecodeError) -> Error {
    let problem = format!("a row of the tracker's tables {error}");
    match error {
        DecodeError::Damaged(_) => {
            let advice = "A tracker with an empty store fills them again from the stream";
            Error::new(ErrorKind::Damaged, format!("{problem}. {advice}")).with_source(error)
        }
        DecodeError::Newer(_) => Error::new(ErrorKind::NewerFormat, problem).with_source(error),
    }
}

/// Lets this crate give a layout to the types of another.
pub struct Blob<T>(T);

/// Declares `$body` as the body of a `Blob<$live>`. It is written as the frozen type `$with` says.
///
/// `$remote` names that blob's type again, because serde takes it only as a string.
macro_rules! blob {
    ($body:ident, $remote:literal, $live:ty, $with:literal) => {
        #[derive(Serialize, Deserialize)]
        #[serde(remote = $remote)]
        pub struct $body(#[serde(with = $with)] $live);

        pavane::protocol::bodies!($body => Blob<$live>);
    };
}

blob!(TrackBlob, "Blob::<TrackedSaga>", TrackedSaga, "Track1");
blob!(
    EventsBlob,
    "Blob::<Vec<Envelope>>",
    Vec<Envelope>,
    "As::<Vec<Envelope1>>"
);
blob!(
    ParkedBlob,
    "Blob::<ParkedItem>",
    ParkedItem,
    "As::<FromInto<ParkedItem1>>"
);
blob!(ManifestBlob, "Blob::<Manifest>", Manifest, "Manifest1");

impl Layout for Blob<TrackedSaga> {
    type Body = TrackBlob;

    fn write_fields(&self, fields: &mut FieldWriter) {
        if !self.0.discarded.is_empty() {
            fields.put(DISCARDED, Some(self.0.discarded));
        }
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.0.discarded = fields.take(DISCARDED)?.unwrap_or_default();
        Ok(())
    }
}

impl Layout for Blob<Vec<Envelope>> {
    type Body = EventsBlob;
}

impl Layout for Blob<ParkedItem> {
    type Body = ParkedBlob;
}

impl Layout for Blob<Manifest> {
    type Body = ManifestBlob;

    fn write_fields(&self, fields: &mut FieldWriter) {
        let handlers = self.0.handlers.iter();
        let contracts: Vec<_> = handlers.map(|handler| &handler.contract).collect();
        if contracts.iter().any(|contract| contract.is_some()) {
            fields.put(CONTRACTS, Json::of(&contracts).ok());
        }
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        let Some(json) = fields.take::<Json>(CONTRACTS)? else {
            return Ok(());
        };
        let contracts: Vec<Option<Contract>> = json
            .parse()
            .map_err(|error| DecodeError::Newer(error.to_string()))?;
        for (handler, contract) in self.0.handlers.iter_mut().zip(contracts) {
            handler.contract = contract;
        }
        Ok(())
    }
}
