//! Durations in URLs and on the command line, written as in the attributes.

use std::time::Duration;

use humantime::DurationError;

/// Somewhat less than the longest duration, in the longest unit.
const MOST_YEARS: f64 = 5e11;

/// Reads a duration such as `1m 30s`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    // humantime panics when fractions carry a sum past the longest duration. The macros catch that,
    // but a program may abort on a panic, so here it sees no numbers that could add up so far.
    let unspaced: String = text.split_whitespace().collect();
    let numbers = unspaced.split(|c: char| !c.is_ascii_digit());
    if numbers.flat_map(str::parse::<f64>).sum::<f64>() > MOST_YEARS {
        return Err(DurationError::NumberOverflow);
    }
    humantime::parse_duration(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_write_them() {
        for text in ["90s", "90 s", "1m30s", "1.5m", "90000ms", "90000000000ns"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        let longest_hold = Duration::from_hours(366 * 24);
        assert_eq!(parse_duration("31622400000ms"), Ok(longest_hold));
    }

    #[test]
    fn absurd_durations_are_refused() {
        for text in [
            "18446744073709551615s 1000ms",
            "18446744 073709551 615s 1000ms",
            "300000000000y 284542046090y 19767615s 1000ms",
            "90",
            "",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
