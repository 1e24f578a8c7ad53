//! The builder behind both the attribute and the API by hand.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::future::poll_fn;
use std::num::NonZeroU32;
use std::pin::pin;
use std::time::Duration;

use compact_str::{CompactString, format_compact};

use super::acquire::Plan;
use super::options::{Keys, MOST_KEYS, Options, canonical, excerpt};
use super::start::{Caller, Start};
use super::{Guard, Lease, OnLost};
use crate::clock::Moment;
use crate::engine::Intent;
use crate::engine::block_on;
use crate::observe::Origin;
use crate::{LockError, Locks};

/// A lock with its options, from [`Locks::lock`] or [`Locks::lock_all`].
///
/// Options are checked when the lock is asked for. Cancelling any of the async methods leaves the
/// queue, or releases what was won.
#[derive(Clone, Debug)]
#[must_use = "nothing is locked until `acquire` or `run`"]
pub struct LockRequest {
    /// `None` stands for the scoped or the installed one.
    locks: Option<Locks>,
    backend: Option<Cow<'static, str>>,
    keys: Keys,
    origin: Origin,
    options: Options,
}

impl LockRequest {
    pub(crate) fn new(origin: Origin, keys: impl IntoIterator<Item: Display>) -> Self {
        // One more than the limit is enough to refuse, even if the iterator has no end.
        let keys = keys.into_iter().take(MOST_KEYS + 1);
        Self::of(origin, keys.map(|key| format_compact!("{key}")).collect())
    }

    #[inline]
    pub(crate) fn one(origin: Origin, key: fmt::Arguments<'_>) -> Self {
        let mut text = CompactString::default();
        text.write_fmt(key)
            .expect("a key's `Display` does not fail");
        Self::of(origin, Keys::from_buf([text]))
    }

    #[inline]
    fn of(origin: Origin, keys: Keys) -> Self {
        Self {
            locks: None,
            backend: None,
            keys,
            origin,
            options: Options::default(),
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn locks(mut self, locks: &Locks) -> Self {
        self.locks = Some(locks.clone());
        self
    }

    /// Uses the backend of this name in place of the default one.
    pub fn backend(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.backend = Some(name.into());
        self
    }

    /// Sets the length of the lease, from 100 ms to 30 days. Without [`renew`](Self::renew) it is
    /// also the longest that the hold lasts. The default is 30 s, renewed.
    #[inline]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.options.ttl = Some(ttl.into());
        self
    }

    /// Extends the lease for as long as the hold goes on.
    #[inline]
    pub fn renew(mut self) -> Self {
        self.options.renew = true;
        self
    }

    /// Sets the longest wait for all the keys. Zero tries once. The default is 30 s.
    #[inline]
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = Some(wait.into());
        self
    }

    /// Waits without a bound, also through outages of the store.
    #[inline]
    pub fn wait_forever(self) -> Self {
        self.wait(Duration::MAX)
    }

    /// Makes this a read lock, which holds beside other shared holds.
    #[inline]
    pub fn shared(mut self) -> Self {
        self.options.shared = true;
        self
    }

    /// Makes this a semaphore with at most that many holders.
    pub fn permits(mut self, permits: impl TryInto<u32>) -> Self {
        self.options.permits = Some(permits.try_into().ok().and_then(NonZeroU32::new));
        self
    }

    /// Ends renewal and the lease this long after the grant, so that a hung body cannot hold for ever.
    #[inline]
    pub fn hold_at_most(mut self, limit: Duration) -> Self {
        self.options.at_most = Some(limit.into());
        self
    }

    /// Keeps others out for this long after the grant, even past a release, a crash or shutdown.
    /// It needs one exclusive key, and makes the default wait zero.
    #[inline]
    pub fn hold_at_least(mut self, minimum: Duration) -> Self {
        self.options.at_least = Some(minimum.into());
        self
    }

    /// Says what becomes of a body whose lease ends first. A [`Guard`] has no body.
    #[inline]
    pub fn on_lost(mut self, on_lost: OnLost) -> Self {
        self.options.on_lost = on_lost;
        self
    }

    /// Waits for the lock, and returns a guard that holds it.
    pub async fn acquire(mut self) -> Result<Guard, LockError> {
        tokio::task::coop::consume_budget().await;
        Guard::acquire(&self.plan(false)?).await
    }

    /// [`acquire`](Self::acquire), for a thread that may block.
    pub fn acquire_blocking(self) -> Result<Guard, LockError> {
        block_on(self.acquire())
    }

    /// Returns a guard that holds the lock with `condition` true.
    ///
    /// The condition is checked under the lock. While it is false, the lock is released and tried
    /// again with back-off, until the wait runs out with [`LockError::Busy`].
    pub async fn acquire_when<F: Future<Output = bool>>(
        mut self,
        condition: impl FnMut() -> F,
    ) -> Result<Guard, LockError> {
        Guard::acquire_when(&mut self.plan(false)?, condition).await
    }

    /// Runs `body` under the lock, as the attribute does: it is polled only while the lease is
    /// certain, and calls inside it with the same key borrow this hold.
    pub fn run<F: Future>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        // Each layer that passes the body on has room for a copy of it.
        let body = Box::pin(body);
        // In a block, so that it is dropped within its last step, where it may still re-enter.
        #[expect(clippy::redundant_async_block)]
        self.run_made(|_| async move { body.await })
    }

    /// [`run`](Self::run), for a body that wants its [`Lease`].
    pub fn run_with<F: Future>(
        self,
        body: impl FnOnce(Lease) -> F,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        self.run_made(|lease| {
            let lease = lease.clone();
            async move { body(lease).await }
        })
    }

    /// What the attribute calls. `make` only makes the body's future, and runs none of it.
    #[doc(hidden)]
    pub fn run_made<F: Future>(
        self,
        make: impl FnOnce(&Lease) -> F,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        let mut start = Start::Asked(self);
        async move {
            poll_fn(|cx| start.poll(Caller::Async, cx)).await?;
            let call = start.call();
            let outcome = {
                let body = pin!(make(call.lease()));
                call.run(body).await
            };
            call.end(outcome.as_ref().err()).await;
            outcome
        }
    }

    /// Runs a plain function under the lock, blocking this thread while it waits. The function
    /// cannot be stopped: if the lease ends first, the call returns [`LockError::Lost`] afterwards.
    pub fn run_blocking<T>(self, body: impl FnOnce(&Lease) -> T) -> Result<T, LockError> {
        let mut start = Start::Asked(self);
        block_on(poll_fn(|cx| start.poll(Caller::Blocking, cx)))?;
        let call = start.call();
        let outcome = call.run_blocking(body);
        block_on(call.end(outcome.as_ref().err()));
        outcome
    }

    pub(super) fn cancels_on_loss(&self) -> bool {
        self.options.on_lost == OnLost::Cancel
    }

    /// Checks the request, and takes its keys.
    #[inline(always)]
    pub(super) fn plan(&mut self, stoppable: bool) -> Result<Plan, LockError> {
        let Self {
            locks,
            backend,
            keys,
            origin,
            options,
        } = self;
        let name = backend.as_deref();
        let backend = Locks::resolve(locks.as_ref(), name).map_err(|failure| {
            failure.at(
                keys.first().map_or("", |key| excerpt(key)),
                name.unwrap_or(""),
            )
        })?;
        canonical(keys).map_err(|(failure, key)| failure.at(key, &backend.name))?;
        let terms = options.terms(keys.len());
        let terms = terms.map_err(|failure| failure.at(&keys[0], &backend.name))?;
        let started = Moment::now();
        let intent = Intent {
            terms,
            origin: *origin,
            deadline: started + options.wait(),
            stoppable,
            nested: super::is_guarded(),
        };
        Ok(Plan {
            backend,
            keys: std::mem::take(keys),
            intent,
            on_lost: options.on_lost,
            started,
        })
    }
}
