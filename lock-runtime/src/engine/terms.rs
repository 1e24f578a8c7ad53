//! What a caller asks of a lease, and the arithmetic of leases.

use std::time::Duration;

use crate::clock::{Moment, Nanos};
use crate::store::Mode;

/// How long after its arrival a grant may still pass between local callers. Other processes wait
/// this much longer at most, and so the store is asked for this much more than the `ttl`.
pub(super) const TURN: Nanos = Nanos::from_millis(4);

/// Callers can pass a grant on, or share it, only when their terms are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub mode: Mode,
    pub ttl: Nanos,
    pub extent: Extent,
    pub at_least: Nanos,
}

/// How long a hold may last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Renewed for as long as the hold goes on.
    Unbounded,
    /// One lease, and no longer than this.
    OneLease { at_most: Nanos },
    /// Renewed until this long after the grant.
    Renewed { at_most: Nanos },
    /// Renewed until the holder sets a limit. The first of several keys must not wear out while
    /// the last is awaited.
    Provisional,
}

impl Terms {
    /// What the store is asked for.
    pub(super) fn lease(&self) -> Nanos {
        Nanos(self.ttl.0 + TURN.0)
    }

    /// When a hold must end, however well it is renewed.
    pub fn limit(&self, sent: Moment, granted: Moment) -> Moment {
        match self.extent {
            Extent::Unbounded | Extent::Provisional => Moment::NEVER,
            Extent::Renewed { at_most } => granted + at_most,
            Extent::OneLease { at_most } => {
                certain_until(sent, self.lease()).min(granted + at_most)
            }
        }
    }

    /// Whether a grant on these terms may serve more than one caller.
    pub(super) fn transferable(&self) -> bool {
        self.at_least == Nanos::ZERO && self.extent != Extent::Provisional
    }
}

/// The end of a lease on the local clock. The store's count began no sooner than the request was
/// sent, and the margin allows for a store whose clock runs fast. It exceeds [`TURN`], so no hold
/// outlasts its `ttl` unrenewed.
pub(super) fn certain_until(sent: Moment, lease: Nanos) -> Moment {
    let margin = Nanos::from_millis(5).0 + lease.0 / 50;
    sent + Nanos(lease.0.saturating_sub(margin))
}

/// The pause after this many failures in a row. The first may be only a stale connection, so it
/// has none.
pub(super) fn retry_pause(failures: u32) -> Duration {
    match failures {
        0 | 1 => Duration::ZERO,
        _ => Duration::from_millis(250.min(2 << failures.min(8))),
    }
}
