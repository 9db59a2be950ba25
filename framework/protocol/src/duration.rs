//! Parses lengths of time. Environment variables, flags, files and macros all share this syntax.

use std::time::Duration;

/// Why a text is not a length of time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DurationError {
    /// It has no number, no unit or an unknown unit.
    #[error("expected a length of time, such as \"500ms\", \"30s\" or \"3days\"")]
    Malformed,
    /// It has the unit `M`.
    #[error("M may mean minutes or months: write `min` or `months`")]
    Ambiguous,
    /// It is a time limit that nothing could meet.
    #[error("expected a length of time of at least 1ms")]
    TooShort,
}

/// Reads a length of time, such as `500ms`, `30s` or `1h 30min`. Case and spacing do not matter.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    // To humantime `M` means months and `m` minutes, so ignoring its case would change the meaning.
    let mut units = text.split(|char: char| !char.is_alphabetic());
    if units.any(|unit| unit == "M") {
        return Err(DurationError::Ambiguous);
    }
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| DurationError::Malformed)
}

/// Reads a deadline, a timeout or a pause as [`parse_duration`] does, and refuses one below a
/// millisecond.
pub fn parse_time_limit(text: &str) -> Result<Duration, DurationError> {
    let limit = parse_duration(text)?;
    if limit < Duration::from_millis(1) {
        return Err(DurationError::TooShort);
    }
    Ok(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spacing_do_not_matter() {
        for text in [
            "5m",
            "5min",
            " 5 MIN\n",
            "5 Minutes",
            "300S",
            "4m 60s",
            "300000MS",
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(300)), "{text}");
        }
    }

    #[test]
    fn a_capital_m_is_refused_wherever_it_stands() {
        for text in ["5M", "5 M", "1H30M", "1M30s"] {
            assert_eq!(
                parse_duration(text),
                Err(DurationError::Ambiguous),
                "{text}"
            );
        }
    }

    #[test]
    fn a_malformed_length_of_time_is_refused() {
        for text in [
            "",
            "5",
            "-5s",
            "soon",
            "5 parsecs",
            "99999999999999999999years",
        ] {
            assert_eq!(
                parse_duration(text),
                Err(DurationError::Malformed),
                "{text}"
            );
        }
    }

    #[test]
    fn a_time_limit_is_at_least_a_millisecond() {
        assert_eq!(parse_time_limit("0s"), Err(DurationError::TooShort));
        assert_eq!(parse_time_limit("999us"), Err(DurationError::TooShort));
        assert_eq!(parse_time_limit("1ms"), Ok(Duration::from_millis(1)));
    }
}
