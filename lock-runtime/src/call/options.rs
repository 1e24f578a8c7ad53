//! A call's options and keys: their defaults and their limits.

use std::num::NonZeroU32;

use compact_str::CompactString;
use smallvec::SmallVec;

use crate::clock::Nanos;
use crate::engine::{Extent, Terms};
use crate::error::Failure;
use crate::store::Mode;

const DAY: u64 = 24 * 3600 * 1000;
const DEFAULT_TTL: Nanos = Nanos::from_millis(30_000);
const DEFAULT_WAIT: Nanos = Nanos::from_millis(30_000);
const SHORTEST_TTL: Nanos = Nanos::from_millis(100);
const LONGEST_TTL: Nanos = Nanos::from_millis(30 * DAY);
const LONGEST_MINIMUM_HOLD: Nanos = Nanos::from_millis(366 * DAY);
const LONGEST_KEY: usize = 1024;
pub(super) const MOST_KEYS: usize = 10_000;

pub(super) type Keys = SmallVec<[CompactString; 1]>;

/// What becomes of a body whose lease ends first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnLost {
    /// An async body is dropped. A plain function runs on. Either way the call returns
    /// [`LockError::Lost`](crate::LockError::Lost).
    #[default]
    Cancel,
    /// The body runs to its end, perhaps beside the next holder, and the call returns its result.
    /// The loss is logged.
    Finish,
}

/// The options as they were given.
#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub ttl: Option<Nanos>,
    pub renew: bool,
    pub wait: Option<Nanos>,
    pub shared: bool,
    /// The inner `None` is a count out of range.
    pub permits: Option<Option<NonZeroU32>>,
    pub at_most: Option<Nanos>,
    pub at_least: Option<Nanos>,
    pub on_lost: OnLost,
}

impl Options {
    pub fn wait(&self) -> Nanos {
        self.wait.unwrap_or(match self.at_least {
            Some(_) => Nanos::ZERO,
            None => DEFAULT_WAIT,
        })
    }

    #[inline(always)]
    pub fn terms(&self, keys: usize) -> Result<Terms, Failure> {
        let mode = match (self.shared, self.permits) {
            (false, None) => Mode::Exclusive,
            (true, None) => Mode::Shared,
            (false, Some(Some(permits))) => Mode::Counted(permits),
            (false, Some(None)) => return invalid("`permits` must be from 1 to 4,294,967,295"),
            (true, Some(_)) => return invalid("`shared` and `permits` exclude each other"),
        };
        let ttl = self.ttl.unwrap_or(DEFAULT_TTL);
        if !(SHORTEST_TTL..=LONGEST_TTL).contains(&ttl) {
            return invalid(format_args!(
                "`ttl` must be from 100 ms to 30 days, not {ttl:?}"
            ));
        }
        let at_most = self.at_most.unwrap_or(Nanos::MAX);
        let at_least = self.at_least.unwrap_or(Nanos::ZERO);
        if at_most < SHORTEST_TTL {
            return invalid(format_args!(
                "`hold_at_most` must be 100 ms or more, not {at_most:?}"
            ));
        }
        if at_least > LONGEST_MINIMUM_HOLD {
            return invalid(format_args!(
                "`hold_at_least` must be 366 days or less, not {at_least:?}"
            ));
        }
        if at_least > at_most {
            return invalid("`hold_at_least` must not exceed `hold_at_most`");
        }
        if self.at_least.is_some() && (mode != Mode::Exclusive || keys > 1) {
            return invalid("`hold_at_least` needs one exclusive key");
        }
        let extent = match self.at_most {
            _ if self.ttl.is_some() && !self.renew => Extent::OneLease { at_most },
            Some(_) => Extent::Renewed { at_most },
            None => Extent::Unbounded,
        };
        Ok(Terms {
            mode,
            ttl,
            extent,
            at_least,
        })
    }
}

#[cold]
fn invalid(reason: impl ToString) -> Result<Terms, Failure> {
    Err(Failure::InvalidOption(reason.to_string()))
}

pub(crate) fn check_key(key: &str) -> Result<(), Failure> {
    match key.len() {
        1..=LONGEST_KEY => Ok(()),
        length => Err(Failure::InvalidKey(format!(
            "a key has 1 to 1,024 bytes, not {length}"
        ))),
    }
}

/// The start of a key of any length, for an error.
pub(crate) fn excerpt(key: &str) -> &str {
    &key[..key.floor_char_boundary(LONGEST_KEY)]
}

/// Puts keys in the one order in which all callers take them, so that no two can deadlock.
/// A failure comes with the key at fault.
#[inline(always)]
pub(super) fn canonical(keys: &mut Keys) -> Result<(), (Failure, &str)> {
    let count = |reason: &str| Err((Failure::InvalidKey(reason.to_owned()), ""));
    match keys.len() {
        0 => return count("the list of keys is empty"),
        1 => {}
        2..=MOST_KEYS => {
            keys.sort_unstable();
            keys.dedup();
        }
        _ => return count("a call takes at most 10,000 keys"),
    }
    keys.iter()
        .try_for_each(|key| check_key(key).map_err(|failure| (failure, excerpt(key))))
}
