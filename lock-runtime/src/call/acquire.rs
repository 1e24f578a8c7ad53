//! From a checked request to a hold of all its keys.
//!
//! Keys are awaited one at a time, in canonical order, holding only those before. As a short cut,
//! a run of keys is tried in one batch, without waiting; all that was won beyond the first busy key
//! is given back before that key is awaited.

use std::future::poll_fn;
use std::sync::Arc;

use compact_str::CompactString;

use super::Lease;
use super::hold::Hold;
use super::options::{Keys, OnLost};
use crate::LockError;
use crate::clock::Moment;
use crate::engine::{Backend, Claim, Extent, Intent};
use crate::error::Failure;
use crate::observe::Watch;
use crate::store::StoreError;

/// A request that has passed its checks.
pub(super) struct Plan {
    pub backend: Arc<Backend>,
    /// In canonical order.
    pub keys: Keys,
    pub intent: Intent,
    pub on_lost: OnLost,
    pub started: Moment,
}

impl Plan {
    pub fn error(&self, failure: Failure) -> LockError {
        failure.at(&self.keys[0], &self.backend.name)
    }

    #[inline(always)]
    pub fn watch_wait(&self) -> Watch {
        Watch::wait(self.intent.origin.site(), &self.backend.name, &self.keys[0])
    }

    #[inline]
    pub fn watch_hold(&self, lease: &Lease) -> Watch {
        let (site, backend) = (self.intent.origin.site(), &self.backend.name);
        Watch::hold(site, backend, || (lease.key(), lease.token()))
    }

    /// Acquires every key, and reports the wait.
    pub async fn acquire_all(&self) -> Result<Hold, LockError> {
        let wait = self.watch_wait();
        wait.end(self.acquire(&self.keys, self.started).await)
    }

    /// Acquires `keys`, and returns a hold that was just seen to stand.
    pub async fn acquire(&self, keys: &[CompactString], now: Moment) -> Result<Hold, LockError> {
        self.complete(self.enter(keys, now), keys).await
    }

    /// Puts a lone key in line, which may grant it at once. Several are left to `complete`.
    #[inline(always)]
    pub fn enter(&self, keys: &[CompactString], now: Moment) -> Hold {
        let mut hold = Hold::new(Arc::clone(&self.backend));
        if let [key] = keys {
            hold.lease.claims = [Claim::new(self.backend.namespace(), key, self.intent)].into();
            self.backend.enter(&hold.lease.claims, now);
        }
        hold
    }

    /// Goes on from [`enter`](Self::enter).
    pub async fn complete(
        &self,
        mut hold: Hold,
        keys: &[CompactString],
    ) -> Result<Hold, LockError> {
        loop {
            if keys.len() == 1 {
                verdicts(&mut hold, 0).await.map_err(|(_, error)| error)?;
            } else {
                Box::pin(self.claim_several(&mut hold, keys)).await?;
            }
            if let Some(claim) = hold.lease.claims.iter().find(|claim| claim.is_stopped()) {
                return Err(hold.error(Failure::Closed, claim));
            }
            // No body has run, so a lease that is over already is no loss, only a failed attempt.
            let now = Moment::now();
            match hold.lease.ended(now) {
                None => return Ok(hold),
                Some(claim) if self.intent.deadline <= now => {
                    let cause = "the lease ended before the body could start";
                    return Err(hold.error(Failure::Store(StoreError::unavailable(cause)), claim));
                }
                Some(_) => drop(hold),
            }
            hold = self.enter(keys, now);
        }
    }

    async fn claim_several(
        &self,
        hold: &mut Hold,
        keys: &[CompactString],
    ) -> Result<(), LockError> {
        let mut intent = self.intent;
        if intent.terms.extent != Extent::Unbounded {
            intent.terms.extent = Extent::Provisional;
        }
        // After a failed try the next is kept short, so that the work stays linear in the keys.
        let mut stride = keys.len();
        while let rest @ [_, ..] = &keys[hold.lease.claims.len()..] {
            let now = Moment::now();
            let mut next = &rest[..1];
            let quiet = self.backend.count_quiet(&rest[..stride.min(rest.len())]);
            if quiet > 1 {
                let at_once = Intent {
                    deadline: now.min(intent.deadline),
                    ..intent
                };
                match claim(hold, &rest[..quiet], at_once, now).await {
                    Ok(()) => {
                        stride = keys.len().min(2 * stride);
                        continue;
                    }
                    Err((_, error)) if intent.deadline <= now => return Err(error),
                    Err((won, _)) => (next, stride) = (&rest[won..=won], 2 * won + 2),
                }
            }
            claim(hold, next, intent, Moment::now())
                .await
                .map_err(|(_, error)| error)?;
        }
        if intent.terms.extent == Extent::Provisional {
            let now = Moment::now();
            self.backend
                .limit(&hold.lease.claims, self.intent.terms.limit(now, now), now);
        }
        Ok(())
    }
}

/// Adds `keys` to the hold. At a refusal it keeps those before, and returns their number.
async fn claim(
    hold: &mut Hold,
    keys: &[CompactString],
    intent: Intent,
    now: Moment,
) -> Result<(), (usize, LockError)> {
    let first = hold.lease.claims.len();
    for key in keys {
        let claim = Claim::new(hold.backend.namespace(), key, intent);
        hold.lease.claims.push(claim);
    }
    hold.backend.enter(&hold.lease.claims[first..], now);
    verdicts(hold, first).await
}

async fn verdicts(hold: &mut Hold, first: usize) -> Result<(), (usize, LockError)> {
    for place in first..hold.lease.claims.len() {
        let claim = &hold.lease.claims[place];
        if let Err(failure) = poll_fn(|cx| claim.poll(cx, Claim::verdict)).await {
            let error = hold.error(failure, claim);
            hold.truncate(place, Moment::now());
            return Err((place - first, error));
        }
    }
    Ok(())
}
