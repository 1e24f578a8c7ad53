//! A held entry: its lease, its renewal, and the callers that hold under it.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::effects::Context;
use super::pending::PendingAcquire;
use super::terms::{HAND_OVER_TIME, local_deadline};
use super::{RenewalPolicy, Stage, Terms, Waiter};
use crate::clock::Moment;
use crate::observe::LogEvent;
use crate::store::{Answer, Mode, Operation, Owner, Reply, StoreError, StoreToken};

/// A hold without a limit draws a warning once it has lasted this many leases.
const SUSPICIOUS_LEASES: u32 = 10;
/// How many copies may be sent beside a renewal that stalls.
const RESENDS: u8 = 3;

pub(super) struct Grant {
    pub owner: Owner,
    pub terms: Terms,
    /// One caller, or the readers that were waiting when the grant came.
    pub holders: SmallVec<[Arc<Waiter>; 1]>,
    /// The latest lock delay that a holder has left.
    pub delay_until: Moment,
    token: StoreToken,
    hand_overs: u16,
    arrived: Moment,
    /// When the last confirmed request was sent, and the lease that the store gave it.
    confirmed: (Moment, Duration),
    /// The end of the hold, however well it is renewed.
    limit: Moment,
    /// When to look for holders that have not picked the grant up.
    check_pickup_at: Moment,
    renewal: Renewal,
    failures: u32,
    has_warned: bool,
}

#[derive(Clone, Copy)]
enum Renewal {
    Due(Moment),
    InFlight {
        resends: u8,
    },
    /// Shutdown lets the lease run out.
    Stopped,
    /// The hold is over, but work may still be under way, so the entry stays until then.
    Ended {
        release_at: Moment,
    },
}

impl Grant {
    pub fn new(
        acquire: &PendingAcquire,
        (token, lease): (StoreToken, Duration),
        sent: Moment,
        now: Moment,
    ) -> Self {
        let mut grant = Self {
            owner: acquire.owner,
            terms: acquire.terms,
            holders: SmallVec::new(),
            delay_until: Moment::PAST,
            token,
            hand_overs: 0,
            arrived: now,
            confirmed: (sent, lease),
            limit: acquire.terms.limit(sent, now),
            check_pickup_at: Moment::NEVER,
            renewal: Renewal::Stopped,
            failures: 0,
            has_warned: false,
        };
        grant.plan_renewal(sent, lease);
        grant
    }

    /// When the entry is to be released, if the hold is over.
    pub fn release_at(&self) -> Option<Moment> {
        match self.renewal {
            Renewal::Ended { release_at } => Some(release_at),
            _ => None,
        }
    }

    /// The end of a lock delay that frees the key sooner than the store would.
    pub fn delayed_release(&self) -> Option<Moment> {
        let is_early = self.holders.is_empty() && self.delay_until < self.store_expiry();
        self.release_at().filter(|_| is_early)
    }

    pub fn due(&self) -> Moment {
        self.check_pickup_at.min(match self.renewal {
            Renewal::Due(due) => due.min(self.deadline()),
            Renewal::InFlight { .. } | Renewal::Stopped => self.deadline(),
            Renewal::Ended { release_at } => release_at,
        })
    }

    pub fn admit(&mut self, waiter: Arc<Waiter>, cx: &mut Context) {
        let pick_up_by = cx.now + waiter.intent.pickup_time;
        self.check_pickup_at = self.check_pickup_at.min(pick_up_by);
        cx.tell(&waiter, |status| {
            status.outcome = Some(Ok(self.token.fencing(self.hand_overs)));
            (status.deadline, status.stage) = (self.deadline(), Stage::PickUpBy(pick_up_by));
        });
        self.holders.push(waiter);
    }

    /// Readies the grant for `next`, unless other processes have waited long enough.
    pub fn hand_over(&mut self, next: &Waiter, now: Moment) -> bool {
        let is_allowed = next.intent.terms == self.terms
            && self.terms.mode != Mode::Shared
            && self.terms.is_transferable()
            && self.hand_overs < StoreToken::HAND_OVERS
            && now < self.deadline().min(self.arrived + HAND_OVER_TIME)
            && self.release_at().is_none();
        self.hand_overs += u16::from(is_allowed);
        is_allowed
    }

    /// Keeps the entry, unrenewed, for what is left of the lock delay. Returns whether any is.
    pub fn start_delay(&mut self, now: Moment) -> bool {
        let release_at = self.delay_until.min(self.limit).min(self.store_expiry());
        if release_at > now {
            self.renewal = Renewal::Ended { release_at };
        }
        release_at > now
    }

    /// Ends the leases of the holders that did not pick the grant up in time, and returns them.
    pub fn take_back(&mut self, now: Moment) -> Vec<Arc<Waiter>> {
        let mut late = Vec::new();
        if self.check_pickup_at > now {
            return late;
        }
        self.check_pickup_at = Moment::NEVER;
        for holder in &self.holders {
            let mut status = holder.status();
            match (status.stage, status.is_held(now)) {
                (Stage::PickUpBy(time), true) if time > now => {
                    self.check_pickup_at = self.check_pickup_at.min(time);
                }
                (Stage::PickUpBy(_), _) => {
                    status.deadline = Moment::PAST;
                    late.push(Arc::clone(holder));
                }
                _ => {}
            }
        }
        late
    }

    pub fn set_limit(&mut self, limit: Moment, cx: &mut Context) {
        self.limit = limit;
        self.publish_deadline(cx);
    }

    pub fn renew_now(&mut self) {
        if let Renewal::Due(due) = &mut self.renewal {
            *due = Moment::PAST;
        }
    }

    /// Whether a stalled renewal is to be sent again.
    pub fn take_resend(&mut self) -> bool {
        let Renewal::InFlight { resends } = &mut self.renewal else {
            return false;
        };
        mem::replace(resends, resends.saturating_sub(1)) > 0
    }

    /// Ends renewal, and tells the holders to stop.
    pub fn stop(&mut self, cx: &mut Context) {
        if self.release_at().is_none() {
            self.renewal = Renewal::Stopped;
        }
        for holder in &self.holders {
            cx.tell(holder, |status| status.is_stopped = true);
        }
    }

    /// Ends the hold. The entry stays for as long as the store promised, since a body may be in the
    /// middle of a poll, or be a plain function.
    pub fn lose(&mut self, cause: &'static str, cx: &mut Context) {
        let release_at = self.confirmed.0 + self.confirmed.1;
        (self.renewal, self.check_pickup_at) = (Renewal::Ended { release_at }, cx.now);
        for holder in &self.holders {
            cx.tell(holder, |status| status.deadline = Moment::PAST);
            if !matches!(holder.status().stage, Stage::PickUpBy(_)) {
                cx.log(holder, LogEvent::Lost(cause));
            }
        }
    }

    /// Renews the lease, or ends it, if that is due.
    pub fn advance(&mut self, key: &Arc<str>, cx: &mut Context) {
        match self.renewal {
            Renewal::Ended { .. } => {}
            _ if self.limit <= cx.now => self.lose("the hold reached its ttl or hold_at_most", cx),
            _ if self.deadline() <= cx.now => self.lose("no renewal was confirmed in time", cx),
            Renewal::Due(due) if due <= cx.now => {
                self.renewal = Renewal::InFlight { resends: RESENDS };
                let lease = self.terms.lease();
                cx.send(key, self.owner, Operation::Renew { lease });
                let held = cx.now - self.arrived;
                if self.terms.policy == RenewalPolicy::Unbounded
                    && held >= self.terms.ttl * SUSPICIOUS_LEASES
                    && !mem::replace(&mut self.has_warned, true)
                {
                    cx.log(&self.holders[0], LogEvent::HeldLong(held));
                }
            }
            _ => {}
        }
    }

    /// Takes in the answer to a renewal. One that was sent twice is answered twice.
    pub fn answered(&mut self, answer: Answer, sent: Moment, cx: &mut Context) {
        if self.release_at().is_some() || self.deadline() <= cx.now {
            return;
        }
        let is_awaited = matches!(self.renewal, Renewal::InFlight { .. });
        let error = match answer {
            Ok(Reply::Renewed { lease }) => {
                if sent + lease > self.confirmed.0 + self.confirmed.1 {
                    self.confirmed = (sent, lease);
                }
                if is_awaited {
                    self.plan_renewal(sent, lease);
                }
                cx.log(&self.holders[0], LogEvent::Renewed);
                return self.publish_deadline(cx);
            }
            Ok(Reply::Gone) => return self.lose("the store revoked or forgot the hold", cx),
            Ok(reply) => StoreError::unexpected(reply),
            Err(error) => error,
        };
        if is_awaited {
            if self.failures == 0 {
                cx.log(&self.holders[0], LogEvent::RenewalFailed(error));
            }
            let pause = cx.retry_pause(&mut self.failures);
            self.renewal = Renewal::Due(cx.now + pause.min(self.terms.ttl / 10));
        }
    }

    fn deadline(&self) -> Moment {
        local_deadline(self.confirmed.0, self.confirmed.1).min(self.limit)
    }

    /// When the store drops the entry by itself. It may have promised less than that.
    fn store_expiry(&self) -> Moment {
        self.confirmed.0 + self.terms.lease()
    }

    /// A lease that already lasts until the limit needs no renewal. It still gets one after a
    /// reconnect, which tells whether the store has forgotten it.
    fn plan_renewal(&mut self, sent: Moment, lease: Duration) {
        self.failures = 0;
        self.renewal = Renewal::Due(match self.deadline() == self.limit {
            true => Moment::NEVER,
            false => sent + lease / 3,
        });
    }

    fn publish_deadline(&self, cx: &mut Context) {
        for holder in &self.holders {
            let mut status = holder.status();
            if status.is_held(cx.now) {
                status.deadline = self.deadline();
            } else {
                cx.effects.woken.push(Arc::clone(holder));
            }
        }
    }
}
