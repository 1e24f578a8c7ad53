//! From a request to a call that holds its keys, by borrowing or acquiring each.

use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::coop;

use super::acquire::Plan;
use super::hold::Hold;
use super::reentry::{self, Loan, Passage};
use super::run::Call;
use super::{LockRequest, OnLost};
use crate::LockError;
use crate::clock::Moment;
use crate::engine::Ending;

/// Whether the caller's thread stands still while it waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Async,
    Blocking,
}

/// The stages share their room, so a held lock does not pay for what its acquire needed. None of
/// this is generic, so it is compiled once and not for each guarded function.
pub(super) enum Start {
    Asked(LockRequest),
    Waiting(BoxFuture<'static, Result<Call, LockError>>),
    Holding(Call),
}

impl Start {
    pub fn poll(&mut self, caller: Caller, cx: &mut Context<'_>) -> Poll<Result<(), LockError>> {
        if let Self::Asked(request) = self {
            if caller == Caller::Async {
                // A loop of calls that never have to wait would otherwise starve its runtime.
                ready!(coop::poll_proceed(cx)).made_progress();
            }
            let stoppable = caller == Caller::Async && request.cancels_on_loss();
            let plan = request.plan(stoppable)?;
            self.begin(plan, caller)?;
        }
        if let Self::Waiting(call) = self {
            *self = Self::Holding(ready!(call.poll_unpin(cx))?);
        }
        // From here on the body may have run.
        self.call().frame().hold.ending = Ending::Abandoned;
        Poll::Ready(Ok(()))
    }

    /// Only after [`poll`](Self::poll) has succeeded.
    #[inline]
    pub fn call(&mut self) -> &mut Call {
        match self {
            Self::Holding(call) => call,
            _ => unreachable!("a body runs only once its keys are held"),
        }
    }

    #[inline(always)]
    fn begin(&mut self, plan: Plan, caller: Caller) -> Result<(), LockError> {
        let loan = match plan.intent.nested {
            true => reentry::borrow(&plan)?.map(Box::new),
            false => None,
        };
        let mut wait = plan.watch_wait();
        if let Some(loan) = loan {
            *self = Self::Waiting(Box::pin(async move {
                let (hold, passages) = wait.end(add_missing(*loan, &plan, caller).await)?;
                let mut call = Call::new(&plan, hold);
                call.frame().set_passages(passages);
                Ok(call)
            }));
            return Ok(());
        }
        let hold = plan.enter(&plan.keys, plan.started);
        // A body that may be cancelled has its lease checked before its first step anyway.
        if plan.on_lost == OnLost::Cancel
            && matches!(&hold.lease.claims[..], [claim] if claim.token().is_some() && !claim.is_stopped())
        {
            wait.conclude(None);
            drop(wait);
            *self = Self::Holding(Call::new(&plan, hold));
        } else {
            *self = Self::Waiting(Box::pin(async move {
                let hold = wait.end(plan.complete(hold, &plan.keys).await)?;
                Ok(Call::new(&plan, hold))
            }));
        }
        Ok(())
    }
}

/// Adds to a loan the keys that it lacks.
async fn add_missing(
    mut loan: Loan,
    plan: &Plan,
    caller: Caller,
) -> Result<(Hold, Vec<Passage>), LockError> {
    let passages = loan.pass_gates(plan, caller == Caller::Blocking).await?;
    if !loan.missing.is_empty() {
        let mut own = plan.acquire(&loan.missing, Moment::now()).await?;
        let claims = &mut loan.hold.lease.claims;
        claims.append(&mut own.lease.claims);
        claims.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    }
    Ok((loan.hold, passages))
}
