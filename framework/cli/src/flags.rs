//! Flags that `pavane sagas` and `pavane parked` share.

use pavane::protocol::{Json, Resolution};

/// Every operator command is recorded with these.
#[derive(clap::Args)]
pub struct Signature {
    /// Your reason
    #[arg(long)]
    pub why: String,
    /// Your name
    #[arg(long, env = "USER", default_value = "an operator")]
    pub by: String,
}

/// How a step ended. With neither flag, a compensation, completion or reaction is done.
#[derive(clap::Args)]
pub struct Ending {
    /// It succeeded, with this event body
    #[arg(long, value_name = "JSON", value_parser = parse_json, conflicts_with = "rejected")]
    succeeded: Option<Json>,
    /// It rejected, with this event body
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    rejected: Option<Json>,
}

impl Ending {
    pub fn resolution(&self) -> Resolution {
        match (&self.succeeded, &self.rejected) {
            (Some(body), _) => Resolution::Succeeded(body.clone()),
            (None, Some(body)) => Resolution::Rejected(body.clone()),
            (None, None) => Resolution::Done,
        }
    }
}

fn parse_json(text: &str) -> serde_json::Result<Json> {
    serde_json::from_str(text)
}
