//! One caller's stake in one key: all that the caller and the table share.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use tokio::sync::Notify;

use super::Terms;
use crate::clock::Moment;
use crate::error::Failure;
use crate::observe::Origin;
use crate::store::{self, IfBusy, Operation, StoreError};

/// What a caller wants of each of its keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Intent {
    pub terms: Terms,
    pub origin: Origin,
    /// When the wait runs out.
    pub deadline: Moment,
    /// Whether shutdown can stop the body, and so should wait for it.
    pub stoppable: bool,
    /// Whether the call comes from the body of another.
    pub nested: bool,
}

impl Intent {
    pub(super) fn acquire(&self, if_busy: IfBusy) -> Operation {
        Operation::Acquire(store::Acquire {
            mode: self.terms.mode,
            lease: self.terms.lease().into(),
            at_least: self.terms.at_least.into(),
            if_busy,
            function: self.origin.site().function,
        })
    }
}

/// A claim waits, is granted or refused, and ends. Only the table moves it along, under its own
/// lock, and calls [`notify`](Self::notify) once it has let go of that.
pub(crate) struct Claim {
    /// With the namespace.
    pub key: Arc<str>,
    namespace_len: u16,
    pub intent: Intent,
    /// The fencing token, and zero until the grant.
    token: AtomicI64,
    /// Why it was refused or, once it has a token, why its release failed.
    failure: OnceLock<Box<Failure>>,
    /// The lease's end. Once it is `Moment::PAST` again it stays so.
    until: AtomicU64,
    released: AtomicBool,
    stopped: AtomicBool,
    unsettled: AtomicBool,
    /// The caller, its re-entrant calls and its commits in flight. The last of them ends the claim.
    keepers: AtomicU32,
    /// Both sides swap this between their write and their read, so either a watcher sees a change
    /// or the table sees the watcher.
    watched: AtomicBool,
    caller: AtomicWaker,
    others: Notify,
}

// Users may catch panics around a `Lease`. Only the waker's cell lacks these, and it survives a panic.
impl UnwindSafe for Claim {}
impl RefUnwindSafe for Claim {}

impl Claim {
    #[inline(always)]
    pub fn new(namespace: &str, key: &str, intent: Intent) -> Arc<Self> {
        Arc::new(Self {
            key: join(namespace, key),
            namespace_len: u16::try_from(namespace.len()).expect("namespaces are short"),
            intent,
            token: AtomicI64::new(0),
            failure: OnceLock::new(),
            until: AtomicU64::new(Moment::PAST.0),
            released: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            unsettled: AtomicBool::new(false),
            keepers: AtomicU32::new(1),
            watched: AtomicBool::new(false),
            caller: AtomicWaker::new(),
            others: Notify::new(),
        })
    }

    /// The key as the caller wrote it.
    pub fn name(&self) -> &str {
        &self.key[self.namespace_len.into()..]
    }

    pub fn token(&self) -> Option<i64> {
        Some(self.token.load(Acquire)).filter(|&token| token > 0)
    }

    /// The token or the refusal, once there is one.
    pub fn verdict(&self) -> Option<Result<i64, Failure>> {
        // Read first, so that a failed release is not taken for a refusal.
        let failure = self.failure.get();
        let token = self.token().map(Ok);
        token.or_else(|| Some(Err(Failure::clone(failure?))))
    }

    /// The lease's end, unless it has come. After one `None`, no late renewal brings the lease back.
    #[inline]
    pub fn held_until(&self, now: Moment) -> Option<Moment> {
        let end_if_over = |until| (Moment(until) <= now).then_some(Moment::PAST.0);
        self.until
            .fetch_update(AcqRel, Acquire, end_if_over)
            .err()
            .map(Moment)
    }

    /// How the release went, once the caller need wait for it no longer.
    #[inline]
    pub fn released(&self) -> Option<Result<(), Failure>> {
        self.released.load(Acquire).then(|| {
            let failure = self.failure.get();
            failure.map_or(Ok(()), |failure| Err(Failure::clone(failure)))
        })
    }

    /// Whether shutdown wants the body stopped.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Acquire)
    }

    /// Says that work done under this claim may yet take effect, so that its lease must run out
    /// instead of being released. Only a keeper may say so.
    #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
    pub fn unsettle(&self) {
        self.unsettled.store(true, Release);
    }

    pub(super) fn is_unsettled(&self) -> bool {
        self.unsettled.load(Acquire)
    }

    /// Only a keeper may add one.
    pub fn add_keeper(&self) {
        self.keepers.fetch_add(1, Relaxed);
    }

    /// Returns whether that was the last.
    pub fn remove_keeper(&self) -> bool {
        self.keepers.fetch_sub(1, AcqRel) == 1
    }

    pub fn has_one_keeper(&self) -> bool {
        self.keepers.load(Acquire) == 1
    }

    /// Ready once `look` finds something. It takes no room in a future, but wakes only one task: it
    /// is for the call that made the claim, or the keeper that ended it.
    #[inline]
    pub fn poll<T>(&self, cx: &mut Context<'_>, look: impl Fn(&Self) -> Option<T>) -> Poll<T> {
        let found = look(self).or_else(|| {
            self.caller.register(cx.waker());
            self.watched.swap(true, AcqRel);
            look(self)
        });
        found.map_or(Poll::Pending, Poll::Ready)
    }

    /// Spares the caller a wake-up for the end that it is about to bring about itself.
    #[inline]
    pub fn stop_polling(&self) {
        if self.watched.load(Relaxed) {
            self.caller.take();
        }
    }

    /// Waits until `look` finds something. Any number of tasks may.
    pub async fn watch<T>(&self, look: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = look(self) {
                return found;
            }
            // Made before the second look, so that it catches a change that comes right after.
            let changed = self.others.notified();
            self.watched.swap(true, AcqRel);
            if look(self).is_none() {
                changed.await;
            }
        }
    }

    /// Called after a change. Returns whether anyone must be told of it.
    pub(super) fn take_watchers(&self) -> bool {
        self.watched.swap(false, AcqRel)
    }

    pub(super) fn notify(&self) {
        self.caller.wake();
        self.others.notify_waiters();
    }

    pub(super) fn grant(&self, token: i64, until: Moment) {
        self.until.store(until.0, Release);
        self.token.store(token, Release);
    }

    pub(super) fn refuse(&self, failure: Failure) {
        self.failure.get_or_init(|| Box::new(failure));
    }

    /// Moves the lease's end. Returns false if the lease has been seen to be over.
    pub(super) fn move_end(&self, until: Moment) -> bool {
        let unless_over = |old| (Moment(old) != Moment::PAST).then_some(until.0);
        self.until
            .fetch_update(AcqRel, Acquire, unless_over)
            .is_ok()
    }

    pub(super) fn end_lease(&self) {
        self.until.store(Moment::PAST.0, Release);
    }

    #[inline]
    pub(super) fn report_release(&self, outcome: Result<(), StoreError>) {
        if let Err(error) = outcome {
            self.failure.get_or_init(|| Box::new(Failure::Store(error)));
        }
        self.released.store(true, Release);
    }

    pub(super) fn stop(&self) {
        self.stopped.store(true, Release);
    }
}

/// Most keys need no allocation but the result's.
fn join(namespace: &str, key: &str) -> Arc<str> {
    let mut whole = compact_str::CompactString::new(namespace);
    whole.push_str(key);
    whole.as_str().into()
}
