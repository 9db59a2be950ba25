//! The broker, as one service uses it: the event stream, the service's journal, and messages
//! between its replicas.
//!
//! [`Bus`] is the trait. [`jetstream`] implements it on a real server, and `testing` implements it
//! in memory. Both build their reads on `reader.rs`.

mod crawl;
mod error;
pub mod jetstream;
mod message;
mod reader;
mod stored;
mod stream;
mod subjects;
mod traits;

pub(crate) use self::error::{BusResult, SendError};
pub use self::jetstream::install_tls_provider;
pub(crate) use self::message::Message;
#[cfg(feature = "testing")]
pub(crate) use self::reader::Reader;
pub(crate) use self::reader::first_match;
pub(crate) use self::stored::StoredMessage;
pub(crate) use self::stream::{
    ACK_WAIT, ConsumerState, Retention, Start, Stream, StreamState, Subscription,
};
pub(crate) use self::subjects::subject_matches;
pub(crate) use self::traits::{Ack, Bus, Feed, PeerMessage, PeerReply};
