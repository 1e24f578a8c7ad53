//! A hold that the caller releases by hand.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::time::Duration;

use super::acquire::Plan;
use super::hold::Hold;
use super::run::Call;
use super::{Lease, reentry};
use crate::LockError;
use crate::backoff::Backoff;
use crate::clock::Moment;
use crate::engine::Ending;
use crate::engine::block_on;
use crate::error::Failure;
use crate::observe::Watch;

const RECHECK: Backoff = Backoff {
    first: Duration::from_millis(4),
    longest: Duration::from_millis(250),
};

/// A held lock. It derefs to its [`Lease`].
///
/// A guard stops nothing when its lease ends, and is not re-entrant.
/// [`LockRequest::run`](crate::LockRequest::run) and the attribute do both.
///
/// Dropping it releases in the background. A process that exits right after may leave the lock to
/// run out, so end with [`release`](Self::release) or [`Locks::shutdown`](crate::Locks::shutdown).
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    hold: Hold,
    watch: Watch,
}

impl Guard {
    /// Releases the lock, and waits until the store knows. If cancelled, the release goes on.
    ///
    /// # Errors
    ///
    /// [`LockError::Lost`] if the lease ended first, and [`LockError::Backend`] if the store
    /// failed. The release is then retried in the background until the lease has run out.
    pub async fn release(mut self) -> Result<(), LockError> {
        let now = Moment::now();
        let held = self.hold.check(now);
        self.watch.conclude(held.as_ref().err());
        let lease = self.hold.lease.clone();
        self.hold.release(Ending::Returned, now).await;
        held?;
        lease.claims.iter().rev().try_for_each(|claim| {
            let released = claim.released().unwrap_or(Ok(()));
            released.map_err(|failure| self.hold.error(failure, claim))
        })
    }

    /// [`release`](Self::release), for a thread that may block.
    pub fn release_blocking(self) -> Result<(), LockError> {
        block_on(self.release())
    }

    fn new(mut hold: Hold, watch: Watch) -> Self {
        hold.ending = Ending::Abandoned;
        Self { hold, watch }
    }

    pub(super) async fn acquire(plan: &Plan) -> Result<Self, LockError> {
        reentry::check_guard(plan)?;
        let hold = plan.acquire_all().await?;
        let watch = plan.watch_hold(&hold.lease);
        Ok(Self::new(hold, watch))
    }

    pub(super) async fn acquire_when<F: Future<Output = bool>>(
        plan: &mut Plan,
        mut condition: impl FnMut() -> F,
    ) -> Result<Self, LockError> {
        reentry::check_guard(plan)?;
        let (mut failures, mut jitter) = (0u32, fastrand::Rng::new());
        loop {
            // The hold stays unused, so being cancelled in the condition leaves no minimum hold.
            let mut call = Call::new(plan, plan.acquire_all().await?);
            let met = call.run(pin!(async { condition().await })).await;
            let (mut hold, mut watch) = call.into_hold();
            if matches!(met, Ok(true)) && hold.lease.is_held() {
                return Ok(Self::new(hold, watch));
            }
            watch.conclude(met.as_ref().err());
            // A failed release is retried, and a store that stays down fails the next acquire.
            hold.release(Ending::Unused, Moment::now()).await;
            drop(watch);

            let left = plan.intent.deadline - Moment::now();
            if left.is_zero() {
                return Err(met.err().unwrap_or_else(|| plan.error(Failure::Busy)));
            }
            failures = failures.saturating_add(1);
            let pause = RECHECK.pause(failures, &mut jitter);
            plan.backend.io.sleep(left.min(pause)).await;
            plan.started = Moment::now();
        }
    }
}

impl Deref for Guard {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.hold.lease
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.hold.lease).finish()
    }
}
