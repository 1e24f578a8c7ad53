//! A held entry: its lease, its renewal, and the callers that hold under it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::bid::Won;
use super::effects::{Effects, unexpected};
use super::terms::{TURN, certain_until, retry_pause};
use super::{Claim, Extent, Terms};
use crate::clock::{Moment, Nanos};
use crate::observe;
use crate::store::{Answer, Operation, Owner, Reply, StoreToken};

/// A hold without a limit is reported once it has lasted this many leases.
const SUSPICIOUS_LEASES: u32 = 10;

pub(super) struct Grant {
    pub owner: Owner,
    pub terms: Terms,
    /// One caller, or the readers that were waiting when the grant came.
    pub holders: SmallVec<[Arc<Claim>; 1]>,
    /// Whether a holder has left work under way.
    pub unsettled: bool,
    token: StoreToken,
    hand_overs: u16,
    arrived: Moment,
    /// The end of the last confirmed lease, with and without the margin for drift.
    certain: Moment,
    vouched: Moment,
    limit: Moment,
    renewal: Renewal,
    failures: u32,
    warned: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Renewal {
    Due(Moment),
    /// `resends`: how many more copies may go beside a request that stalls.
    Asking {
        resends: u8,
    },
    /// The lease runs out.
    Stopped,
    /// The hold has ended. The entry stays for as long as the store vouched for it, since a body
    /// may be in mid-step, or be a plain function, or have left a commit under way.
    Lost,
}

impl Grant {
    #[inline(always)]
    pub fn new(owner: Owner, terms: Terms, won: Won, now: Moment) -> Self {
        let mut grant = Self {
            owner,
            terms,
            holders: SmallVec::new(),
            unsettled: false,
            token: won.token,
            hand_overs: 0,
            arrived: now,
            certain: Moment::PAST,
            vouched: Moment::PAST,
            limit: terms.limit(won.sent, now),
            renewal: Renewal::Asking { resends: 0 },
            failures: 0,
            warned: false,
        };
        grant.confirm(won.sent, won.lease);
        grant
    }

    pub fn is_lost(&self) -> bool {
        self.renewal == Renewal::Lost
    }

    /// Whether the entry should go, though no holder has released it.
    pub fn is_spent(&self, now: Moment) -> bool {
        self.is_lost() && self.vouched <= now
    }

    pub fn due(&self) -> Moment {
        match self.renewal {
            Renewal::Due(due) => due.min(self.end()),
            Renewal::Asking { .. } | Renewal::Stopped => self.end(),
            Renewal::Lost => self.vouched,
        }
    }

    #[inline]
    pub fn admit(&mut self, claim: Arc<Claim>, fx: &mut Effects) {
        claim.grant(self.token.fencing(self.hand_overs), self.end());
        fx.announce(&claim);
        self.holders.push(claim);
    }

    /// Readies the grant for `next`, if the process's turn allows.
    pub fn hand_over(&mut self, next: &Claim, now: Moment) -> bool {
        let allowed = next.intent.terms == self.terms
            && self.terms.transferable()
            && self.hand_overs < StoreToken::HAND_OVERS
            && now < (self.arrived + TURN).min(self.end())
            && !self.is_lost();
        self.hand_overs += u16::from(allowed);
        allowed
    }

    /// Leaves the entry, which has no holder any more, until its lease ends.
    pub fn run_out(&mut self) {
        self.renewal = Renewal::Lost;
    }

    pub fn limit_to(&mut self, limit: Moment, fx: &mut Effects) {
        self.limit = limit;
        self.publish_end(fx);
    }

    pub fn renew_now(&mut self) {
        if let Renewal::Due(due) = &mut self.renewal {
            *due = Moment::PAST;
        }
    }

    pub fn take_resend(&mut self) -> bool {
        let Renewal::Asking {
            resends: left @ 1..,
        } = &mut self.renewal
        else {
            return false;
        };
        *left -= 1;
        true
    }

    /// Ends renewal, and tells the holders to stop.
    pub fn stop(&mut self, fx: &mut Effects) {
        if !self.is_lost() {
            self.renewal = Renewal::Stopped;
        }
        for claim in &self.holders {
            claim.stop();
            fx.announce(claim);
        }
    }

    /// Does what is due.
    pub fn advance(&mut self, key: &Arc<str>, fx: &mut Effects) {
        if self.is_lost() || self.due() > fx.now {
            return;
        }
        if self.limit <= fx.now {
            self.lose("the hold reached its ttl or hold_at_most", fx);
        } else if self.certain <= fx.now {
            self.lose("no renewal was confirmed in time", fx);
        } else {
            self.renewal = Renewal::Asking { resends: 3 };
            let lease = self.terms.lease().into();
            fx.send(key, self.owner, Operation::Renew { lease });
            self.warn_if_hung(fx);
        }
    }

    /// Takes in the answer to a renewal. One that was sent twice is answered twice.
    pub fn answered(&mut self, key: &str, answer: Answer, sent: Moment, fx: &mut Effects) {
        if self.is_lost() || self.end() <= fx.now {
            return;
        }
        let error = match answer {
            Ok(Reply::Renewed { lease }) => {
                tracing::debug!(backend = &*fx.backend, key, "lease renewed");
                self.confirm(sent, lease.into());
                return self.publish_end(fx);
            }
            Ok(Reply::Gone) => return self.lose("the store revoked or forgot the hold", fx),
            Ok(reply) => unexpected(reply),
            Err(error) => error,
        };
        if self.is_renewing() {
            self.failures = self.failures.saturating_add(1);
            if self.failures == 1 {
                tracing::warn!(backend = &*fx.backend, key, %error, "renewal failed; retrying");
            }
            let pause = retry_pause(self.failures).min(Duration::from(self.terms.ttl) / 10);
            self.renewal = Renewal::Due(fx.now + pause);
        }
    }

    fn is_renewing(&self) -> bool {
        matches!(self.renewal, Renewal::Asking { .. })
    }

    fn end(&self) -> Moment {
        self.certain.min(self.limit)
    }

    #[inline]
    fn confirm(&mut self, sent: Moment, lease: Nanos) {
        let certain = certain_until(sent, lease);
        if certain > self.certain {
            (self.certain, self.vouched) = (certain, sent + lease);
        }
        if self.is_renewing() {
            self.failures = 0;
            // A lease that reaches the limit needs no renewal, except to learn what a store that
            // has restarted still knows.
            let reaches_limit = self.certain >= self.limit;
            self.renewal = Renewal::Due(match reaches_limit {
                true => Moment::NEVER,
                false => sent + Nanos(lease.0 / 3),
            });
        }
    }

    fn publish_end(&self, fx: &mut Effects) {
        let over = self
            .holders
            .iter()
            .filter(|claim| !claim.move_end(self.end()));
        over.for_each(|claim| fx.announce(claim));
    }

    fn lose(&mut self, cause: &'static str, fx: &mut Effects) {
        self.renewal = Renewal::Lost;
        for claim in &self.holders {
            claim.end_lease();
            observe::loss(claim.intent.origin.site(), &fx.backend, claim.name(), cause);
            fx.announce(claim);
        }
    }

    fn warn_if_hung(&mut self, fx: &Effects) {
        let held = fx.now - self.arrived;
        if self.terms.extent == Extent::Unbounded
            && held >= Duration::from(self.terms.ttl) * SUSPICIOUS_LEASES
            && !std::mem::replace(&mut self.warned, true)
            && let Some(claim) = self.holders.first()
        {
            tracing::warn!(
                site.function = claim.intent.origin.site().function,
                backend = &*fx.backend,
                key = claim.name(),
                ?held,
                "lock held for ten leases; set hold_at_most if this body can hang"
            );
        }
    }
}
