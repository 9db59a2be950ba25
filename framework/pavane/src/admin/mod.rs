//! For tools that watch and operate a running system, as the tracker and the `pavane` command do.
//!
//! An [`Operator`] is a tool's connection to one namespace. It has no store and runs no handler.
//!
//! | To | Call |
//! |---|---|
//! | read the event stream | [`Operator::read`], [`Operator::extent`] |
//! | publish exported messages again | [`Operator::import`] |
//! | ask a service how it is | [`Operator::vitals`] |
//! | ask what its store holds | [`Operator::parked`], [`Operator::open_sagas`], [`Operator::saga`], [`Operator::steps`] |
//! | have it retry, discard, resolve, abort, rebuild or replay | [`Operator::send_commands`] |
//!
//! A tool that keeps tables of its own from the stream runs a service with a [`BatchView`].
//!
//! This module speaks in the types of [`protocol`](crate::protocol), which may change in any
//! release.
//!
//! # Example
//!
//! This retries all that is parked in the service `mail`.
//!
//! ```
//! use std::time::Duration;
//!
//! use pavane::admin::{CommandOutcome, Operator};
//! use pavane::protocol::{Action, OperatorCommand, Target};
//! # use pavane::prelude::*;
//! # #[derive(Event, Serialize, Deserialize)]
//! # #[event("users.joined")]
//! # struct Joined;
//! # struct Mail;
//! # #[pavane::handlers]
//! # impl Mail {
//! #     #[on]
//! #     fn welcome(&self, _joined: &Joined) -> Result<()> {
//! #         fatal("the template is missing")
//! #     }
//! # }
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! # let folder = tempfile::tempdir()?;
//! # let nats = pavane_dev::Nats::start(folder.path())?;
//! # // SAFETY: no other thread is running yet.
//! # unsafe { std::env::set_var("NATS_URL", nats.url()); std::env::set_var("PAVANE_DATA", folder.path()) };
//! # let mail = Service::from_env("mail")?.handle(Mail).spawn().await?;
//! # mail.emit(&Joined).await?;
//! # for _ in 0..600 {
//! #     if !mail.parked(1).await?.is_empty() { break }
//! #     tokio::time::sleep(Duration::from_millis(50)).await;
//! # }
//!
//! let operator = Operator::connect("janitor", &pavane::Config::from_env()?).await?;
//!
//! let mut commands = Vec::new();
//! let mut cursor = None;
//! loop {
//!     let page = operator.parked("mail", cursor).await?;
//!     for work in page.items {
//!         let retry = Action::Retry(Target::Job(work.failure.job));
//!         let command = OperatorCommand::new("ada", "the template is back", retry);
//!         commands.push(("mail".to_string(), command));
//!     }
//!     cursor = page.next;
//!     if cursor.is_none() {
//!         break;
//!     }
//! }
//!
//! let outcomes = operator.send_commands(&commands, Duration::from_secs(30)).await?;
//! assert!(matches!(outcomes[..], [CommandOutcome::Done(_)]));
//! # Ok(mail.stop().await?) }
//! ```

mod ask;
mod commands;
mod message;
#[cfg(feature = "postgres")]
mod schema;
mod stream;

use pavane_protocol::check_token;

pub use self::commands::CommandOutcome;
pub use self::message::RawMessage;
#[cfg(feature = "postgres")]
pub use self::schema::PostgresSchema;
pub use self::stream::{StreamExtent, StreamReader};
use crate::bus::jetstream::JetStream;
use crate::bus::{Bus, Message};
use crate::config::Config;
pub use crate::handler::batch_view::{BatchView, RecordedEvent};
use crate::model::error::{Error, ErrorKind};
pub use crate::model::inquiry::{Page, ParkedWork, Unanswered};

/// A tool's connection to one namespace. The [module's page](self) has an example.
pub struct Operator {
    bus: JetStream,
    namespace: String,
    name: String,
}

impl Operator {
    /// Connects to NATS. `name` is the tool's name, which becomes the source of its commands.
    ///
    /// It fails if the name or a setting is invalid, or if NATS cannot be reached.
    pub async fn connect(name: &str, config: &Config) -> Result<Self, Error> {
        check_token(name)?;
        config.check()?;
        Ok(Self {
            bus: JetStream::connect(config, name).await?,
            namespace: config.namespace.clone(),
            name: name.into(),
        })
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<(), Error> {
        match self.bus.publish(messages).await {
            Ok(_) => Ok(()),
            Err(error) => {
                Err(Error::new(ErrorKind::BrokerUnavailable, error.to_string()).with_source(error))
            }
        }
    }
}
