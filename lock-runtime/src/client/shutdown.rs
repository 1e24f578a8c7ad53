//! An orderly end.

use std::time::Duration;

use tokio::time::sleep;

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
        self.engines().for_each(|e| e.handle(Event::Close));
        let (locks, grace_ends) = (self.clone(), Moment::now() + grace);
        let shutdown = async move {
            while Moment::now() < grace_ends && locks.unfinished(|_| true).is_some() {
                sleep(LOOK_EVERY).await;
            }
            locks.engines().for_each(|e| e.handle(Event::Stop));
            // The last release starts now, or when the last lock delay is over.
            let mut last_release = Moment::now();
            while let Some(last_delay) = locks.unfinished(|holder| holder.intent.is_stoppable)
                && Moment::now() < last_release.max(last_delay) + STORE_TIMEOUT
            {
                last_release = last_release.max(last_delay);
                sleep(LOOK_EVERY).await;
            }
        };
        self.backends[0].engine.io.spawn(shutdown).await;
    }

    /// [`shutdown`](Self::shutdown), for a thread that may block.
    pub fn shutdown_blocking(&self) {
        block_on(self.shutdown());
    }

    /// [`shutdown_within`](Self::shutdown_within), for a thread that may block.
    pub fn shutdown_within_blocking(&self, grace: Duration) {
        block_on(self.shutdown_within(grace));
    }

    fn unfinished(&self, is_awaited: fn(&Waiter) -> bool) -> Option<Moment> {
        let of_engine = |engine: &Engine| engine.read(|state| state.unfinished(is_awaited));
        self.engines().filter_map(of_engine).max()
    }
}
