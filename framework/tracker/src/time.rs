//! Times, and how they relate to ids.
//!
//! The id of a run or an event is a UUIDv7, which begins with the time at which it was made. So a
//! span of time is a range of ids, and the tables need no index on time.

use std::time::{Duration, SystemTime};

use pavane::protocol::{Timestamp, Version};
use uuid::Uuid;

pub const MICROS_PER_MINUTE: i64 = 60_000_000;

/// What [`time_or_age`] reads, for error messages.
pub const TIME_OR_AGE: &str = "a time such as 2030-01-31T08:00:00Z, or an age such as 15m";

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// The number of the minute in which a time lies, counted from 1970.
pub fn minute(time: Timestamp) -> i64 {
    time.micros() / MICROS_PER_MINUTE
}

/// No id that was made at this time or later is lower than this one.
pub fn first_id_at(time: Timestamp) -> Uuid {
    Version::at(time).uuid(0)
}

/// When an id was made, to the millisecond.
pub fn created_at(id: Uuid) -> Timestamp {
    let Some(time) = id.get_timestamp() else {
        return Timestamp::default();
    };
    let (seconds, nanos) = time.to_unix();
    Timestamp::default() + Duration::new(seconds, nanos)
}

/// Reads a time in RFC 3339, or an age such as `15m`, which counts back from now.
pub fn time_or_age(text: &str) -> Result<Timestamp, String> {
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    match pavane::parse_duration(text) {
        Ok(age) => Ok(now() - age),
        Err(_) => Err(format!("expected {TIME_OR_AGE}")),
    }
}
