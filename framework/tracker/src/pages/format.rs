//! Writes durations and counts for people.

use std::time::Duration;

/// What stands in place of a figure that there is none of.
pub const NO_VALUE: &str = "–";

/// A duration, rounded to the unit that suits it.
pub fn duration(duration: Duration) -> String {
    const MINUTE: f64 = 60.0;
    const HOUR: f64 = 60.0 * MINUTE;
    const DAY: f64 = 24.0 * HOUR;

    let seconds = duration.as_secs_f64();
    if seconds < 0.01 {
        format!("{:.1} ms", seconds * 1e3)
    } else if seconds < 1.0 {
        format!("{:.0} ms", seconds * 1e3)
    } else if seconds < 10.0 {
        format!("{seconds:.1} s")
    } else if seconds < 2.0 * MINUTE {
        format!("{seconds:.0} s")
    } else if seconds < 2.0 * HOUR {
        format!("{:.0} min", seconds / MINUTE)
    } else if seconds < 2.0 * DAY {
        format!("{:.0} h", seconds / HOUR)
    } else {
        format!("{:.0} days", seconds / DAY)
    }
}

pub fn optional_duration(value: Option<Duration>) -> String {
    value.map_or(NO_VALUE.into(), duration)
}

/// A count, with commas between its thousands.
pub fn number(count: i64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    groups.join(",")
}

/// A status or state such as `needs_attention`, with spaces between its words.
pub fn words(state: &str) -> String {
    state.replace('_', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_takes_a_larger_unit_once_it_fills_two() {
        assert_eq!(duration(Duration::from_micros(1240)), "1.2 ms");
        assert_eq!(duration(Duration::from_secs(119)), "119 s");
        assert_eq!(duration(Duration::from_secs(120)), "2 min");
        assert_eq!(duration(Duration::from_secs(48 * 3600)), "2 days");
    }

    #[test]
    fn a_count_has_commas_between_its_thousands() {
        assert_eq!(number(999), "999");
        assert_eq!(number(1_234_567), "1,234,567");
    }
}
