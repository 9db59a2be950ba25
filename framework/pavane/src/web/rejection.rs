//! The reasons for which the server turns a request away before any route sees it, and the response
//! for each.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;

use super::errors::{refusal, try_later};
use crate::HttpLimits;

const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rejection {
    TooManyConnections,
    TooManyRequests,
    /// The bodies in flight leave no room for this one at present.
    TooManyBytes,
    /// The body would not fit even if it were the only one.
    BodyTooLarge,
    BodyTooSlow,
    BodyBroken,
}

impl Rejection {
    /// The `reason` label of the metric that counts requests past a limit. A broken body is past no
    /// limit.
    pub fn metric_label(self) -> Option<&'static str> {
        match self {
            Self::TooManyConnections => Some("connections"),
            Self::TooManyRequests => Some("requests"),
            Self::TooManyBytes => Some("bytes"),
            Self::BodyTooLarge => Some("too_large"),
            Self::BodyTooSlow => Some("too_slow"),
            Self::BodyBroken => None,
        }
    }

    pub fn response(self, limits: &HttpLimits) -> Response {
        match self {
            Self::TooManyConnections => busy(limits.max_connections, "connections"),
            Self::TooManyRequests => busy(limits.max_connections, "requests in progress"),
            Self::TooManyBytes => busy(limits.max_bytes, "bytes in flight"),
            Self::BodyTooLarge => {
                let limit = limits.max_bytes;
                let error =
                    format!("the body is over the server's limit of {limit} bytes in flight");
                refusal(StatusCode::PAYLOAD_TOO_LARGE, error)
            }
            Self::BodyTooSlow => {
                let limit = humantime::format_duration(limits.read_timeout);
                let error = format!("the body did not arrive within {limit}");
                try_later(StatusCode::REQUEST_TIMEOUT, error, RETRY_AFTER)
            }
            Self::BodyBroken => refusal(
                StatusCode::BAD_REQUEST,
                "the body was cut short or malformed",
            ),
        }
    }
}

fn busy(limit: usize, unit: &str) -> Response {
    let error = format!("the server is at its limit of {limit} {unit}. Try again shortly");
    try_later(StatusCode::SERVICE_UNAVAILABLE, error, RETRY_AFTER)
}
