//! A body's run under its hold.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::FusedFuture;

use super::Lease;
use super::acquire::Plan;
use super::frame::{self, Frame};
use super::hold::Hold;
use crate::LockError;
use crate::backend::{Claim, Ending};
use crate::clock::Moment;
use crate::error::Failure;
use crate::observe::Watch;

pub(super) struct Call {
    /// `None` only during a step of the body.
    frame: Option<Frame>,
    watch: Watch,
    /// When the lease was last seen to stand, or to have ended.
    checked: Moment,
}

impl Call {
    #[inline(always)]
    pub fn new(plan: &Plan, mut hold: Hold) -> Self {
        hold.ending = Ending::Abandoned;
        Self {
            watch: plan.watch_hold(&hold.lease),
            frame: Some(Frame::new(hold, plan.intent.terms.mode, plan.on_lost)),
            checked: plan.started,
        }
    }

    #[inline]
    pub fn lease(&mut self) -> &Lease {
        &self.frame().hold.lease
    }

    /// Polls the body only while the lease stands. The body must be dropped before the call ends.
    pub async fn run<F: Future>(&mut self, mut body: Pin<&mut F>) -> Result<F::Output, LockError> {
        let mut interruption = pin!(None);
        poll_fn(move |cx| {
            let _entered = self.watch.enter();
            self.check_may_go_on()?;
            if let Poll::Ready(output) = frame::within(&mut self.frame, || body.as_mut().poll(cx)) {
                return Poll::Ready(self.check_result(output));
            }
            if interruption.is_none() {
                interruption.set(Some(interrupted(self.lease().clone()).fuse()));
            }
            let signal = interruption.as_mut().as_pin_mut();
            if signal.is_some_and(|signal| signal.is_terminated() || signal.poll(cx).is_ready()) {
                self.check_may_go_on()?;
            }
            Poll::Pending
        })
        .await
    }

    pub fn run_blocking<T>(&mut self, body: impl FnOnce(&Lease) -> T) -> Result<T, LockError> {
        let _entered = self.watch.enter();
        self.check_lease()?;
        let lease = self.lease().clone();
        let output = frame::within(&mut self.frame, || body(&lease));
        self.check_result(output)
    }

    /// Releases. That can fail without harm to the body's result: it is logged and retried.
    pub fn end(&mut self, error: Option<&LockError>) -> impl Future<Output = ()> + use<> {
        self.watch.conclude(error);
        let ending = error.map_or(Ending::Returned, |_| Ending::Abandoned);
        let now = self.checked;
        let ended = self.frame().hold.let_go(ending, now);
        async move {
            for claim in &ended {
                claim.watch(|claim| claim.released().map(drop)).await;
            }
        }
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

    #[inline]
    fn check_lease(&mut self) -> Result<(), LockError> {
        let now = Moment::now();
        self.checked = now;
        let frame = self.frame();
        if frame.is_cancellable() {
            frame.hold.check(now)
        } else {
            Ok(())
        }
    }

    fn check_result<T>(&mut self, output: T) -> Result<T, LockError> {
        self.check_lease().map(|()| output)
    }

    #[inline]
    fn check_may_go_on(&mut self) -> Result<(), LockError> {
        self.check_lease()?;
        let frame = self.frame();
        match frame
            .hold
            .lease
            .claims
            .iter()
            .find(|claim| claim.is_stopped())
        {
            Some(claim) if frame.is_cancellable() => Err(frame.hold.error(Failure::Lost, claim)),
            _ => Ok(()),
        }
    }
}

/// It reads no clock, since the watchdog marks a lease that has run out.
async fn interrupted(lease: Lease) {
    let test = |claim: &Claim| claim.is_stopped() || claim.held_until(Moment::PAST).is_none();
    lease.any(test).await;
}
