//! Ownership of claims: whoever drops the last `Hold` of a claim ends it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::Lease;
use super::lease::Claims;
use crate::LockError;
use crate::clock::Moment;
use crate::engine::{Backend, Claim, Ending};
use crate::error::Failure;

/// Claims that wait or hold. Dropping it leaves the queue or releases, in the background, which is
/// what makes every await of an acquire safe to cancel.
pub(super) struct Hold {
    pub backend: Arc<Backend>,
    pub lease: Lease,
    /// What a drop means at this stage.
    pub ending: Ending,
}

impl Hold {
    pub fn new(backend: Arc<Backend>) -> Self {
        let lease = Lease {
            claims: Claims::new(),
        };
        Self {
            backend,
            lease,
            ending: Ending::Unused,
        }
    }

    /// Becomes one more keeper of a claim whose body is running.
    pub fn borrow(&mut self, claim: &Arc<Claim>) {
        claim.add_keeper();
        self.lease.claims.push(Arc::clone(claim));
        self.ending = Ending::Abandoned;
    }

    /// Lets go of the claims from `first` on.
    pub fn truncate(&mut self, first: usize, now: Moment) {
        let ended = self.lease.claims.drain(first..).collect();
        self.end(ended, now);
    }

    /// Returns those of the claims that had no other keeper.
    #[inline]
    fn end(&self, mut ended: Claims, now: Moment) -> Claims {
        // Only a keeper can add one, so a sole keeper need not count itself out.
        if !ended.iter().all(|claim| claim.has_one_keeper()) {
            ended.retain(|claim| claim.remove_keeper());
        }
        if !ended.is_empty() {
            ended.iter().for_each(|claim| claim.stop_polling());
            self.backend.end(&ended, self.ending, now);
        }
        ended
    }

    /// Lets go of every claim at once. The result waits until the store knows or has failed.
    #[inline]
    pub fn release(&mut self, ending: Ending, now: Moment) -> impl Future<Output = ()> + use<> {
        self.ending = ending;
        let claims = std::mem::take(&mut self.lease.claims);
        let (ended, mut released) = (self.end(claims, now), 0);
        poll_fn(move |cx| {
            for claim in &ended[released..] {
                ready!(claim.poll(cx, |claim| claim.released().map(drop)));
                released += 1;
            }
            Poll::Ready(())
        })
    }

    /// `Lost`, if the lease is over.
    #[inline]
    pub fn check(&self, now: Moment) -> Result<(), LockError> {
        let ended = self.lease.ended(now);
        ended.map_or(Ok(()), |claim| Err(self.error(Failure::Lost, claim)))
    }

    #[cold]
    pub fn error(&self, failure: Failure, claim: &Claim) -> LockError {
        failure.at(claim.name(), &self.backend.name)
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        let mut clone = Self::new(Arc::clone(&self.backend));
        self.lease
            .claims
            .iter()
            .for_each(|claim| clone.borrow(claim));
        clone
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if !self.lease.claims.is_empty() {
            self.truncate(0, Moment::now());
        }
    }
}
