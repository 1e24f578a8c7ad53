//! How long to pause before trying again.

use std::time::Duration;

use fastrand::Rng;

/// Exponential back-off with jitter, so that callers who failed together do not retry together.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The pause after this many failures in a row: from half to all of a length that starts at
    /// `first` and doubles up to `longest`. Before any failure there is none.
    pub fn pause(self, failures: u32, jitter: &mut Rng) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else {
            return Duration::ZERO;
        };
        let length = self.first.saturating_mul(2u32.saturating_pow(doublings));
        length.min(self.longest).mul_f64(1.0 - jitter.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_and_vary_by_half() {
        let backoff = Backoff {
            first: Duration::from_millis(4),
            longest: Duration::from_millis(50),
        };
        let mut jitter = Rng::with_seed(1);
        assert_eq!(backoff.pause(0, &mut jitter), Duration::ZERO);
        for (failures, millis) in [(1, 4), (2, 8), (4, 32), (5, 50), (u32::MAX, 50)] {
            let length = Duration::from_millis(millis);
            let mut pauses = [(); 200].map(|()| backoff.pause(failures, &mut jitter));
            pauses.sort();
            assert!((length / 2..length * 6 / 10).contains(&pauses[0]));
            assert!((length * 9 / 10..=length).contains(&pauses[199]));
        }
    }
}
