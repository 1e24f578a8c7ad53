//! The one thread on which connections, timers and the watchdog run.
//!
//! Callers may have several runtimes, none, or a blocked one, so nothing that a held lock needs
//! lives on theirs.

use std::pin::pin;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle};
use tokio::time::Sleep;

pub(crate) fn handle() -> &'static Handle {
    static HANDLE: LazyLock<Handle> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("the system lets lock-runtime start a Tokio runtime");
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("lock-runtime".to_owned())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))
            .expect("the system lets lock-runtime start a thread");
        handle
    });
    &HANDLE
}

/// Starts `work` on our thread. It goes on even if the returned future is dropped.
pub(crate) fn spawn<F>(work: F) -> impl Future<Output = F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let task = handle().spawn(work);
    async {
        // The runtime never stops and nobody aborts the task, so only a panic can end it early.
        task.await
            .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

/// A timer that any executor can poll.
pub(crate) fn sleep(length: Duration) -> Sleep {
    let _context = handle().enter();
    tokio::time::sleep(length)
}

/// Parks this thread until `work` is done.
#[inline]
pub(crate) fn block_on<F: Future>(work: F) -> F::Output {
    // Inside a Tokio task whose budget is spent, a constrained future would wait for a wake-up
    // from the very scheduler that it blocks.
    let mut work = pin!(tokio::task::coop::unconstrained(work));
    // Work that is done at once needs no waker to be made.
    let at_once = work.as_mut().now_or_never();
    at_once.unwrap_or_else(|| pollster::block_on(work))
}
