//! A hold that the caller releases by hand.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::time::Duration;

use super::{Call, Lease, Plan};
use crate::backoff::Backoff;
use crate::clock::Moment;
use crate::engine::block_on;
use crate::error::{ErrorKind, LockError};

const RECHECK: Backoff = Backoff {
    first: Duration::from_millis(4),
    longest: Duration::from_millis(250),
};

/// A held lock. It derefs to its [`Lease`].
///
/// A guard stops nothing when its lease ends, is not re-entrant, and leaves no lock delay when it
/// is dropped. Give work that can be cancelled to [`LockRequest::run`](crate::LockRequest::run).
///
/// Dropping it releases in the background. A process that exits right after may leave the lock to
/// run out, so end with [`release`](Self::release) or [`Locks::shutdown`](crate::Locks::shutdown).
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard(Call);

impl Guard {
    /// Releases the lock, and waits until the store knows. If cancelled, the release goes on.
    ///
    /// # Errors
    ///
    /// [`LockError::Lost`] if the lease ended first, and [`LockError::Backend`] if the store
    /// failed. The release is then retried in the background until the lease has run out.
    pub async fn release(mut self) -> Result<(), LockError> {
        let held = self.0.check(|_| false);
        self.0.span.conclude(held.as_ref().err());
        held.and(self.0.end().await)
    }

    /// [`release`](Self::release), for a thread that may block.
    pub fn release_blocking(self) -> Result<(), LockError> {
        block_on(self.release())
    }

    pub(crate) fn new(call: Call) -> Self {
        call.mark_used();
        Self(call)
    }

    pub(crate) async fn acquire_when<F: Future<Output = bool>>(
        plan: &Plan,
        mut condition: impl FnMut() -> F,
    ) -> Result<Self, LockError> {
        let (mut failures, mut jitter) = (0u32, fastrand::Rng::new());
        loop {
            // The hold stays unused, so being cancelled in the condition leaves no minimum hold.
            let mut call = Call::start(plan).await?;
            let met = call.run(pin!(Some(async { condition().await }))).await;
            if matches!(met, Ok(true)) && call.lease().is_held() {
                return Ok(Self::new(call));
            }
            call.span.conclude(met.as_ref().err());
            // A failed release is retried, and a store that stays down fails the next acquire.
            let _ = call.end().await;
            let left = plan.intent.wait_until - Moment::now();
            if left.is_zero() {
                met?;
                return Err(ErrorKind::Busy.at(&plan.keys[0], &plan.engine.name));
            }
            failures = failures.saturating_add(1);
            let pause = RECHECK.pause(failures, &mut jitter);
            plan.engine.io.sleep(left.min(pause)).await;
        }
    }
}

impl Deref for Guard {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        self.0.lease()
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(self.0.lease()).finish()
    }
}
