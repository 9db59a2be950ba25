//! Creates Pavane's streams, and checks that those which exist are safe to use.

use std::sync::atomic::Ordering;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy, StorageType};
use tokio::time::{Instant, sleep};

use super::JetStream;
use super::api::NO_ARGUMENTS;
use super::api_error::call_refused;
use super::stream_info::{StreamInfo, StreamSettings};
use crate::bus::{BusResult, Stream};
use crate::model::error::{Error, ErrorKind};

/// A cluster that is just forming does not know all of its nodes yet, and looks like one that has
/// too few. It gets this long to find them.
const CLUSTER_FORMING_TIMEOUT: Duration = Duration::from_secs(8);
const CLUSTER_FORMING_PAUSE: Duration = Duration::from_millis(500);
const DEFAULT_REPLICAS: usize = 3;
/// The server counts nanoseconds in a signed 64-bit number.
const LONGEST_AGE: Duration = Duration::from_nanos(i64::MAX as u64);

/// How long a stream must keep its messages.
#[derive(Clone, Copy)]
enum Keep {
    /// For the event stream: as long as a repair could publish an event again.
    AtLeast(Duration),
    /// For a journal: until its service trims it.
    UntilTrimmed,
}

impl JetStream {
    /// See [`Bus::prepare`](crate::bus::Bus::prepare).
    pub(super) async fn prepare_stream(&self, stream: &Stream) -> BusResult<()> {
        let name = self.stream_name(stream);
        let (subject, keep) = match stream {
            Stream::Events => (
                format!("{}.event.>", self.config.namespace),
                Keep::AtLeast(self.config.outbox_retention),
            ),
            _ => (
                self.subject("journal", &self.service).to_string(),
                Keep::UntilTrimmed,
            ),
        };

        let call = self.stream_call("INFO", stream);
        let absent = ErrorCode::STREAM_NOT_FOUND;
        let info = match self.api.look_up(&call, &NO_ARGUMENTS, absent).await? {
            Some(info) => info,
            None if self.config.create_streams => {
                let settings = self.new_stream_settings(&name, &subject, keep);
                self.create_stream(settings).await?
            }
            None => {
                let problem = "does not exist, and PAVANE_CREATE_STREAMS is off";
                return Err(unsuitable(&name, problem));
            }
        };

        if let Ok(limit @ 1..) = usize::try_from(info.config.max_msg_size) {
            self.max_message_size.fetch_min(limit, Ordering::Relaxed);
        }
        check_settings(&info.config, &subject, keep).map_err(|problem| unsuitable(&name, &problem))
    }

    /// The dedupe window is left at the server's default: two minutes, or less where the server has
    /// a limit.
    fn new_stream_settings(&self, name: &str, subject: &str, keep: Keep) -> stream::Config {
        let mut settings = stream::Config {
            name: name.to_owned(),
            subjects: vec![subject.to_owned()],
            storage: StorageType::File,
            ..Default::default()
        };
        if let Keep::AtLeast(_) = keep {
            settings.max_age = self.config.stream_retention.min(LONGEST_AGE);
        }
        if let Some(bytes) = self.config.stream_max_bytes {
            // A full stream refuses new messages, and drops none that it holds.
            settings.max_bytes = i64::try_from(bytes).unwrap_or(i64::MAX);
            settings.discard = DiscardPolicy::New;
        }
        settings
    }

    /// The number of replicas that a new stream must have, if that is certain.
    fn required_replicas(&self) -> Option<usize> {
        if self.config.stream_replicas.is_some() {
            return self.config.stream_replicas;
        }
        // A single server would count three replicas against the account's storage before it says
        // that it is no cluster.
        let server = self.link.client.server_info();
        if server.jetstream && server.cluster.is_none() && self.config.nats.domain.is_none() {
            return Some(1);
        }
        None
    }

    /// Unless a number of replicas is required, the stream has three, or one where the server or
    /// the account allows no more.
    async fn create_stream(&self, mut settings: stream::Config) -> BusResult<StreamInfo> {
        let call = format!("STREAM.CREATE.{}", settings.name);
        let required_replicas = self.required_replicas();
        settings.num_replicas = required_replicas.unwrap_or(DEFAULT_REPLICAS);

        let began = Instant::now();
        loop {
            let error = match self.api.try_call(&call, &settings).await? {
                Ok(info) => return Ok(info),
                Err(error) => error,
            };
            let may_have_fewer = required_replicas.is_none() && settings.num_replicas > 1;
            match error.error_code() {
                ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::NO_LIMITS
                    if may_have_fewer =>
                {
                    settings.num_replicas = 1;
                }
                ErrorCode::CLUSTER_NO_PEERS if began.elapsed() < CLUSTER_FORMING_TIMEOUT => {
                    sleep(CLUSTER_FORMING_PAUSE).await;
                }
                _ => return Err(call_refused(&call, error)),
            }
        }
    }
}

fn unsuitable(stream: &str, problem: &str) -> Error {
    let message = format!("the stream {stream} {problem}");
    Error::new(ErrorKind::UnsuitableServer, message)
}

/// Says what is wrong with a stream that must hold the messages on `subject`. The text follows the
/// stream's name.
fn check_settings(settings: &StreamSettings, subject: &str, keep: Keep) -> Result<(), String> {
    if !settings.subjects.iter().any(|own| own == subject) {
        return Err(format!("must have the subject {subject}"));
    }
    if settings.retention != RetentionPolicy::Limits {
        return Err("must have `limits` retention".into());
    }
    if settings.storage != StorageType::File {
        return Err("must have `file` storage".into());
    }
    if settings.max_msgs_per_subject > 0 {
        return Err("must have no limit for each subject".into());
    }
    if settings.evicts() {
        let problem = "drops its oldest messages, read or not, when it reaches `max_bytes` or \
                       `max_msgs`: remove the limit, or set its `discard` to `new`";
        return Err(problem.into());
    }
    if settings.sealed {
        let problem =
            "is sealed, and takes no more messages: delete it, and it is made and filled again";
        return Err(problem.into());
    }

    let max_age = settings.max_age();
    let problem = match keep {
        Keep::UntilTrimmed if settings.deny_purge => {
            "has `deny_purge`, so its service could never trim it: create it again without that"
        }
        Keep::UntilTrimmed if max_age.is_some() => "must not drop messages by age",
        Keep::AtLeast(needed) if max_age.is_some_and(|age| age < needed) => {
            "must keep events at least as long as PAVANE_OUTBOX_RETENTION"
        }
        _ => return Ok(()),
    };
    Err(problem.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_IN_NANOS: i64 = 86_400_000_000_000;

    fn check(keep: Keep, change: impl FnOnce(&mut StreamSettings)) -> Result<(), String> {
        let mut settings = StreamSettings {
            subjects: vec!["a.>".into()],
            ..Default::default()
        };
        change(&mut settings);
        check_settings(&settings, "a.>", keep)
    }

    #[test]
    fn events_may_expire_only_after_the_outbox_has_forgotten_them() {
        let keep = Keep::AtLeast(Duration::from_secs(86_400));

        assert_eq!(check(keep, |_| {}), Ok(()));
        assert_eq!(
            check(keep, |settings| settings.max_age_nanos = DAY_IN_NANOS),
            Ok(())
        );
        let problem =
            check(keep, |settings| settings.max_age_nanos = DAY_IN_NANOS / 2).unwrap_err();
        assert!(problem.contains("PAVANE_OUTBOX_RETENTION"), "{problem}");
    }

    #[test]
    fn a_journal_must_be_left_to_its_service_to_trim() {
        let keep = Keep::UntilTrimmed;

        let problem =
            check(keep, |settings| settings.max_age_nanos = 365 * DAY_IN_NANOS).unwrap_err();
        assert!(problem.contains("by age"), "{problem}");
        let problem = check(keep, |settings| settings.deny_purge = true).unwrap_err();
        assert!(problem.contains("deny_purge"), "{problem}");
    }

    #[test]
    fn a_size_limit_must_refuse_new_messages() {
        let limited = |discard| {
            check(Keep::UntilTrimmed, |settings| {
                settings.max_bytes = 1000;
                settings.discard = discard;
            })
        };

        assert_eq!(limited(DiscardPolicy::New), Ok(()));
        assert!(limited(DiscardPolicy::Old).unwrap_err().contains("discard"));
    }
}
