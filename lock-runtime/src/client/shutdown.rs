//! An orderly end.

use std::time::Duration;

use super::Locks;
use crate::clock::Moment;
use crate::engine::{Engine, Event, Waiter, block_on};
use crate::store::STORE_TIMEOUT;

const LOOK_EVERY: Duration = Duration::from_millis(2);

impl Locks {
    /// Ends all locking through this `Locks` and its clones.
    ///
    /// Waiters and later callers get [`Closed`](crate::LockError::Closed). Async bodies are
    /// cancelled with [`Lost`](crate::LockError::Lost), and this waits up to 3 s for them to end,
    /// and then for their lock delays. Holds that cannot be stopped (guards, plain functions,
    /// `on_lost = "finish"`) are no longer renewed, and run out unless they are released first.
    ///
    /// If this is cancelled, the shutdown goes on.
    pub async fn shutdown(&self) {
        self.shutdown_within(Duration::ZERO).await;
    }

    /// [`shutdown`](Self::shutdown), but first gives every hold up to `grace` to end by itself.
    /// Until then, its body may still take further locks.
    pub async fn shutdown_within(&self, grace: Duration) {
        self.engines()
            .for_each(|engine| engine.handle(Event::Close));
        let locks = self.clone();
        let shutdown = async move {
            locks.settle(Moment::now() + grace, |_| true).await;
            locks
                .engines()
                .for_each(|engine| engine.handle(Event::Stop));
            let is_stoppable = |holder: &Waiter| holder.intent.is_stoppable;
            locks
                .settle(Moment::now() + STORE_TIMEOUT, is_stoppable)
                .await;
            // A delay that lasts as long as its lease is left to the store.
            let delays = locks.engines().map(|e| e.read(|state| state.last_delay()));
            if let Some(last_delay) = delays.flatten().max() {
                locks.settle(last_delay + STORE_TIMEOUT, |_| false).await;
            }
        };
        self.inner.all[0].engine.io.spawn(shutdown).await;
    }

    /// [`shutdown`](Self::shutdown), for a thread that may block.
    pub fn shutdown_blocking(&self) {
        block_on(self.shutdown());
    }

    /// [`shutdown_within`](Self::shutdown_within), for a thread that may block.
    pub fn shutdown_within_blocking(&self, grace: Duration) {
        block_on(self.shutdown_within(grace));
    }

    /// Waits for the awaited holders to end, for lock delays, and for releases to be answered.
    async fn settle(&self, deadline: Moment, is_awaited: fn(&Waiter) -> bool) {
        let is_active = |engine: &Engine| engine.read(|state| state.is_active(is_awaited));
        while Moment::now() < deadline && self.engines().any(is_active) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
