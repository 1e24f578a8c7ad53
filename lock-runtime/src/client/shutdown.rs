//! An orderly end.

use std::time::Duration;

use super::Locks;
use crate::clock::Moment;
use crate::engine::Claim;
use crate::engine::block_on;
use crate::store::STORE_TIMEOUT;

const LOOK_EVERY: Duration = Duration::from_millis(2);

impl Locks {
    /// Ends all locking through this `Locks` and its clones.
    ///
    /// Waiters and later callers get [`Closed`](crate::LockError::Closed). Async bodies are
    /// cancelled with [`Lost`](crate::LockError::Lost), and this waits up to 3 s for them to end
    /// and release. Holds that cannot be stopped (guards, plain functions, `on_lost = "finish"`) are
    /// no longer renewed, and run out unless they are released first.
    ///
    /// If this is cancelled, the shutdown goes on.
    pub async fn shutdown(&self) {
        self.shutdown_within(Duration::ZERO).await;
    }

    /// [`shutdown`](Self::shutdown), but first gives every hold up to `grace` to end by itself.
    /// Until then, its body may still take further locks.
    pub async fn shutdown_within(&self, grace: Duration) {
        self.inner.all.iter().for_each(|backend| backend.close());
        let locks = self.clone();
        self.inner.all[0]
            .io
            .spawn(async move {
                locks.settle(grace, |_| true).await;
                locks
                    .inner
                    .all
                    .iter()
                    .for_each(|backend| backend.stop_holders());
                locks
                    .settle(STORE_TIMEOUT, |claim| claim.intent.stoppable)
                    .await;
            })
            .await;
    }

    /// [`shutdown`](Self::shutdown), for a thread that may block.
    pub fn shutdown_blocking(&self) {
        block_on(self.shutdown());
    }

    /// [`shutdown_within`](Self::shutdown_within), for a thread that may block.
    pub fn shutdown_within_blocking(&self, grace: Duration) {
        block_on(self.shutdown_within(grace));
    }

    /// Waits for the awaited holders to end, and for releases to be answered.
    async fn settle(&self, limit: Duration, awaited: fn(&Claim) -> bool) {
        let deadline = Moment::now() + limit;
        let is_active = || {
            self.inner
                .all
                .iter()
                .any(|backend| backend.is_active(awaited))
        };
        while Moment::now() < deadline && is_active() {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
