//! The futures that a body leaves for after its commit.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::task::Poll;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// The futures of an attempt that has not committed yet. Dropping them runs none.
#[derive(Default)]
pub struct Hooks {
    /// The mutex is never locked. It only keeps an `Attempt` `Sync`.
    futures: Mutex<VecDeque<BoxFuture<'static, ()>>>,
    runtime: Option<Handle>,
}

impl Hooks {
    pub(super) fn push(&mut self, future: BoxFuture<'static, ()>) {
        self.futures.get_mut().push_back(future);
        self.runtime = Handle::try_current().ok();
    }

    pub(super) fn committed(self) -> DueHooks {
        DueHooks(self)
    }

    /// Runs them in order. Each leaves the list while it is polled, so one that panics is gone.
    async fn run(&mut self) {
        let futures = self.futures.get_mut();
        poll_fn(|cx| {
            while let Some(mut future) = futures.pop_front() {
                if future.as_mut().poll(cx).is_pending() {
                    futures.push_front(future);
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
        })
        .await;
    }
}

/// The futures of a committed attempt. If the caller is cancelled, a task runs what is left.
#[derive(Default)]
pub struct DueHooks(Hooks);

impl DueHooks {
    pub(super) async fn run(mut self) {
        self.0.run().await;
    }
}

impl Drop for DueHooks {
    fn drop(&mut self) {
        if !self.0.futures.get_mut().is_empty()
            && let Some(runtime) = self.0.runtime.take()
        {
            let mut rest = mem::take(&mut self.0);
            runtime.spawn(async move { rest.run().await });
        }
    }
}
