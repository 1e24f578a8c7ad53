//! A body's run under its hold.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};

use super::Lease;
use super::acquire::Plan;
use super::frame::{self, Frame};
use super::hold::Hold;
use crate::LockError;
use crate::clock::Moment;
use crate::engine::{Claim, Ending};
use crate::error::Failure;
use crate::observe::Watch;

pub(super) struct Call {
    /// `None` only during a step of the body.
    frame: Option<Box<Frame>>,
    watch: Watch,
    /// When the lease was last seen to stand, or to have ended.
    checked: Moment,
    /// Completes when borrowed claims are interrupted, which wake only their lender by themselves.
    borrowed_end: Option<Fuse<BoxFuture<'static, ()>>>,
}

impl Call {
    #[inline(always)]
    pub fn new(plan: &Plan, hold: Hold) -> Self {
        Self {
            watch: plan.watch_hold(&hold.lease),
            frame: Some(Box::new(Frame::new(
                hold,
                plan.intent.terms.mode,
                plan.on_lost,
            ))),
            checked: plan.started,
            borrowed_end: None,
        }
    }

    #[inline]
    pub fn lease(&mut self) -> &Lease {
        &self.frame().hold.lease
    }

    /// Polls the body only while the lease stands. The body must be dropped before the call ends.
    pub fn run<F: Future>(
        &mut self,
        mut body: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        poll_fn(move |cx| {
            let _entered = self.watch.enter();
            self.check_may_go_on()?;
            match frame::within(&mut self.frame, || body.as_mut().poll(cx)) {
                Poll::Ready(output) => Poll::Ready(self.check_result(output)),
                Poll::Pending => self.poll_interruption(cx).map(Err),
            }
        })
    }

    pub fn run_blocking<T>(&mut self, body: impl FnOnce(&Lease) -> T) -> Result<T, LockError> {
        let _entered = self.watch.enter();
        self.check_lease()?;
        let lease = self.lease().clone();
        let output = frame::within(&mut self.frame, || body(&lease));
        self.check_result(output)
    }

    /// Releases. That can fail without harm to the body's result: it is logged and retried.
    #[inline]
    pub fn end(&mut self, error: Option<&LockError>) -> impl Future<Output = ()> + use<> {
        self.watch.conclude(error);
        let ending = error.map_or(Ending::Returned, |_| Ending::Abandoned);
        let now = self.checked;
        self.frame().hold.release(ending, now)
    }

    pub fn into_hold(self) -> (Hold, Watch) {
        let frame = self.frame.expect("a frame is away only during a step");
        (frame.hold, self.watch)
    }

    #[inline]
    pub fn frame(&mut self) -> &mut Frame {
        self.frame
            .as_mut()
            .expect("a frame is away only during a step")
    }

    /// Ready when a body that is waiting must be dropped.
    fn poll_interruption(&mut self, cx: &mut Context<'_>) -> Poll<LockError> {
        let frame = self
            .frame
            .as_ref()
            .expect("a frame is away only during a step");
        let lease = &frame.hold.lease;
        let interrupted = if frame.borrows() {
            let signal = self.borrowed_end.get_or_insert_with(|| {
                let lease = lease.clone();
                async move { lease.any(is_interrupted).await }
                    .boxed()
                    .fuse()
            });
            signal.is_terminated() || signal.poll_unpin(cx).is_ready()
        } else {
            let look = |claim: &Claim| is_interrupted(claim).then_some(());
            lease
                .claims
                .iter()
                .any(|claim| claim.poll(cx, look).is_ready())
        };
        match interrupted.then(|| self.check_may_go_on()) {
            Some(Err(error)) => Poll::Ready(error),
            _ => Poll::Pending,
        }
    }

    #[inline]
    fn check_lease(&mut self) -> Result<(), LockError> {
        self.check(|_| false)
    }

    #[inline]
    fn check_result<T>(&mut self, output: T) -> Result<T, LockError> {
        self.check_lease().map(|()| output)
    }

    #[inline]
    fn check_may_go_on(&mut self) -> Result<(), LockError> {
        self.check(Claim::is_stopped)
    }

    /// `Lost`, if the body may be cancelled and a claim is over or passes the test.
    #[inline]
    fn check(&mut self, test: impl Fn(&Claim) -> bool) -> Result<(), LockError> {
        let now = Moment::now();
        self.checked = now;
        let frame = self.frame();
        let mut claims = frame.hold.lease.claims.iter();
        match claims.find(|claim| claim.held_until(now).is_none() || test(claim)) {
            Some(claim) if frame.is_cancellable() => Err(frame.hold.error(Failure::Lost, claim)),
            _ => Ok(()),
        }
    }
}

/// It reads no clock, since the watchdog marks a lease that has run out.
fn is_interrupted(claim: &Claim) -> bool {
    claim.is_stopped() || claim.held_until(Moment::PAST).is_none()
}
