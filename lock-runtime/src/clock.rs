//! The local clock that leases are counted on.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A time on a clock that never goes back, and goes on while the machine is suspended. It counts
/// nanoseconds, and its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    /// No later than any reading.
    pub const PAST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    /// `Instant` stops during a suspend on Unix, so a holder would wake up trusting an old lease.
    #[cfg(unix)]
    pub fn now() -> Self {
        use rustix::time::{ClockId, clock_gettime};

        #[cfg(any(target_os = "linux", target_os = "android"))]
        let time = clock_gettime(ClockId::Boottime);
        // On macOS this one counts suspends, and `Instant` reads another.
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let time = clock_gettime(ClockId::Monotonic);
        Self::PAST + Duration::try_from(time).expect("the clock counts up from zero")
    }

    #[cfg(not(unix))]
    pub fn now() -> Self {
        use std::sync::LazyLock;
        use std::time::Instant;

        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self::PAST + EPOCH.elapsed()
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        let nanos = u64::try_from(length.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
