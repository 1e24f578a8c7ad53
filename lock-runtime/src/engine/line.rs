//! All that one process has going on for one key.
//!
//! Callers wait in a local queue. One [`Bid`] in the store's queue stands for the first of them.
//! When it wins it becomes a [`Grant`], which serves that caller, and then, for a short turn, those
//! behind it, without a round trip. Last it becomes a [`Departure`], and the next caller bids from
//! the back of the store's queue.
//!
//! Each event changes the state and is followed by [`Line::advance`], which does whatever the state
//! and the time now call for. So no event needs to know what might follow from it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::Claim;
use super::bid::{Bid, Won};
use super::departure::Departure;
use super::effects::Effects;
use super::grant::Grant;
use super::waiters::Waiters;
use crate::clock::Moment;
use crate::error::Failure;
use crate::store::{
    Answer, IfBusy, Mode, Operation, Reply, Request, STORE_TIMEOUT, StoreError, StoreErrorKind,
};

/// How a claim came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// No body ran.
    Unused,
    /// The body was cancelled or panicked, and may have left requests under way.
    Abandoned,
    /// The body returned.
    Returned,
}

#[derive(Default)]
pub(super) struct Line {
    waiters: Waiters,
    bid: Option<Box<Bid>>,
    grants: SmallVec<[Grant; 1]>,
    departures: Vec<Departure>,
}

/// Why the first waiter need not ask the store yet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LocalObstacle {
    Holder,
    Departure,
}

impl Line {
    /// Gives back the room that a crowd has left in an empty line.
    #[inline]
    pub fn shrink(&mut self) {
        if self.waiters.capacity() + self.departures.capacity() > 0 || self.grants.spilled() {
            *self = Self::default();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.is_calm() && self.grants.is_empty()
    }

    /// Whether nobody is on the way in or out.
    fn is_calm(&self) -> bool {
        self.waiters.head().is_none() && self.bid.is_none() && self.departures.is_empty()
    }

    /// Whether the store is about to be told something, or a holder passes the test.
    pub fn is_active(&self, awaited: impl Fn(&Claim) -> bool) -> bool {
        let mut holders = self.grants.iter().flat_map(|grant| &grant.holders);
        self.bid.is_some()
            || self.departures.iter().any(Departure::is_prompt)
            || holders.any(|claim| awaited(claim))
    }

    pub fn enter(&mut self, claim: &Arc<Claim>, fx: &mut Effects) {
        if self.is_empty() && self.take_at_once(claim, fx) {
            return;
        }
        if self.waiters.head().is_none() {
            // The bid of a caller who has left may be refused by a hold that is over by now.
            self.wake();
        } else if claim.intent.deadline <= fx.now
            && let Some(failure) = self.obstacle()
        {
            claim.refuse(failure);
            return fx.announce(claim);
        }
        self.waiters.push(Arc::clone(claim));
    }

    /// Takes a claim out of the line, whether it waits or holds.
    pub fn end(&mut self, claim: &Arc<Claim>, ending: Ending, fx: &mut Effects) {
        let Some((place, seat)) = self.find_holder(claim) else {
            if claim.verdict().is_none() {
                self.waiters.remove(claim);
            }
            return claim.report_release(Ok(()));
        };
        let grant = &mut self.grants[place];
        let holder = grant.holders.swap_remove(seat);
        grant.unsettled |= holder.is_unsettled();
        if !grant.holders.is_empty() {
            return holder.report_release(Ok(()));
        }
        if grant.unsettled {
            grant.run_out();
            return holder.report_release(Ok(()));
        }
        if ending == Ending::Returned
            && grant.terms.mode != Mode::Shared
            && let Some(next) = self.waiters.pop_if(|next| grant.hand_over(next, fx.now))
        {
            grant.admit(next, fx);
            return holder.report_release(Ok(()));
        }
        let operation = match ending {
            Ending::Unused => Operation::Withdraw,
            Ending::Abandoned | Ending::Returned => Operation::Release,
        };
        if fx.ask_now(&claim.key, grant.owner, operation) == Some(Reply::Released) {
            holder.report_release(Ok(()));
        } else {
            let departure =
                Departure::new(grant.owner, &grant.terms, operation, Some(holder), fx.now);
            self.departures.push(departure);
        }
        // Removing copies the grant out, which is a good part of a call on the memory store.
        match self.grants.len() {
            1 => self.grants.clear(),
            _ => drop(self.grants.swap_remove(place)),
        }
    }

    pub fn limit(&mut self, claim: &Arc<Claim>, limit: Moment, fx: &mut Effects) {
        if let Some((place, _)) = self.find_holder(claim) {
            self.grants[place].limit_to(limit, fx);
        }
    }

    pub fn wake(&mut self) {
        self.bid.iter_mut().for_each(|bid| bid.hurry());
    }

    pub fn renew_now(&mut self) {
        self.grants.iter_mut().for_each(Grant::renew_now);
    }

    pub fn stop_holders(&mut self, fx: &mut Effects) {
        self.grants.iter_mut().for_each(|grant| grant.stop(fx));
    }

    pub fn turn_away(&mut self, test: impl Fn(&Claim) -> bool, fx: &mut Effects) {
        self.waiters.refuse(test, &Failure::Closed, fx);
    }

    /// Whether a stalled request is to be sent again beside itself. An acquire never is: the
    /// slower copy could take the key after the release.
    pub fn take_resend(&mut self, request: &Request) -> bool {
        let owner = request.owner;
        match request.operation {
            Operation::Acquire(_) => false,
            Operation::Renew { .. } => self
                .grants
                .iter_mut()
                .any(|g| g.owner == owner && g.take_resend()),
            Operation::Release | Operation::Withdraw => self
                .departures
                .iter_mut()
                .any(|d| d.owner == owner && d.take_resend()),
        }
    }

    pub fn answered(&mut self, request: &Request, answer: Answer, sent: Moment, fx: &mut Effects) {
        let owner = request.owner;
        match request.operation {
            Operation::Acquire(_) => self.bid_answered(answer, sent, fx),
            Operation::Renew { .. } => {
                if let Some(grant) = self.grants.iter_mut().find(|grant| grant.owner == owner) {
                    grant.answered(&request.key, answer, sent, fx);
                }
            }
            Operation::Release | Operation::Withdraw => {
                if let Some(place) = self.departures.iter().position(|d| d.owner == owner)
                    && self.departures[place].answered(&request.key, answer, fx)
                {
                    self.departures.swap_remove(place);
                }
            }
        }
    }

    /// Does all that is due, and returns when something next will be.
    #[inline]
    pub fn advance(&mut self, key: &Arc<str>, fx: &mut Effects) -> Moment {
        if self.is_calm() {
            let due = self.grants.iter().map(Grant::due).min();
            if due.is_none_or(|due| due > fx.now) {
                return due.unwrap_or(Moment::NEVER);
            }
        }
        self.advance_all(key, fx)
    }

    fn advance_all(&mut self, key: &Arc<str>, fx: &mut Effects) -> Moment {
        self.advance_grants(key, fx);
        self.advance_departures(key, fx);
        // Before the bid: its next request would make the answer that is at hand look unknown.
        self.refuse_overdue(fx);
        self.advance_bid(key, fx);

        let waiters = match self.waiters.due() {
            deadline if deadline <= fx.now => deadline + STORE_TIMEOUT,
            deadline => deadline,
        };
        (self.grants.iter().map(Grant::due))
            .chain(self.departures.iter().map(Departure::due))
            .chain(self.bid.as_deref().map(Bid::due))
            .fold(waiters, Moment::min)
    }

    /// The memory store needs no bid for a free key. After any other answer the bid
    /// follows with the same owner, and so repeats the request.
    #[inline]
    fn take_at_once(&mut self, claim: &Arc<Claim>, fx: &mut Effects) -> bool {
        let acquire = claim.intent.acquire(IfBusy::Leave);
        let reply = fx.ask_now(&claim.key, fx.next_owner(), acquire);
        let Some(won) = Won::in_time(reply, fx.now, fx.now) else {
            return false;
        };
        self.grants
            .push(Grant::new(fx.new_owner(), claim.intent.terms, won, fx.now));
        self.grants[0].admit(Arc::clone(claim), fx);
        true
    }

    #[inline]
    fn find_holder(&self, claim: &Arc<Claim>) -> Option<(usize, usize)> {
        self.grants.iter().enumerate().find_map(|(place, grant)| {
            let seat = grant.holders.iter().position(|c| Arc::ptr_eq(c, claim))?;
            Some((place, seat))
        })
    }

    fn bid_answered(&mut self, answer: Answer, sent: Moment, fx: &mut Effects) {
        let Some(bid) = &mut self.bid else { return };
        let (owner, terms) = (bid.owner, bid.terms);
        let won = match bid.answered(answer, sent, fx.now) {
            Ok(Some(won)) => won,
            Err(error) if error.kind() != StoreErrorKind::Unavailable => {
                return self.waiters.refuse(|_| true, &Failure::Store(error), fx);
            }
            Ok(None) | Err(_) => return,
        };
        let mut grant = Grant::new(owner, terms, won, fx.now);
        let shareable = terms.mode == Mode::Shared && terms.transferable();
        while (grant.holders.is_empty() || shareable)
            && let Some(claim) = self.waiters.pop_if(|next| next.intent.terms == terms)
        {
            grant.admit(claim, fx);
        }
        if !grant.holders.is_empty() {
            self.bid = None;
            self.grants.push(grant);
        }
    }

    fn advance_grants(&mut self, key: &Arc<str>, fx: &mut Effects) {
        self.grants.retain(|grant| {
            grant.advance(key, fx);
            let spent = grant.is_spent(fx.now);
            if spent {
                let departure =
                    Departure::new(grant.owner, &grant.terms, Operation::Release, None, fx.now);
                self.departures.push(departure);
            }
            !spent
        });
    }

    fn advance_departures(&mut self, key: &Arc<str>, fx: &mut Effects) {
        for departure in &mut self.departures {
            departure.advance(key, fx);
        }
    }

    fn advance_bid(&mut self, key: &Arc<str>, fx: &mut Effects) {
        let wanted = self.waiters.head().map(|head| head.intent.terms);
        let is_useless =
            |bid: &mut Box<Bid>| !bid.is_asking() && wanted.is_none_or(|terms| !bid.suits(&terms));
        if let Some(bid) = self.bid.take_if(is_useless).filter(|bid| bid.is_placed()) {
            let departure =
                Departure::new(bid.owner, &bid.terms, Operation::Withdraw, None, fx.now);
            self.departures.push(departure);
            self.advance_departures(key, fx);
        }
        let Some(head) = self.waiters.head() else {
            return;
        };
        if self.bid.is_none() && self.local_obstacle().is_none() {
            self.bid = Some(Box::new(Bid::new(head.intent.terms, fx)));
        }
        if let Some(bid) = self.bid.as_mut().filter(|bid| bid.due() <= fx.now) {
            bid.ask(key, head, fx);
        }
    }

    /// Holders in another mode are no reason to hold back: they cannot hand over, and a writer
    /// must stand in the store's queue to keep new readers out.
    fn local_obstacle(&self) -> Option<LocalObstacle> {
        let mode = self.waiters.head()?.intent.terms.mode;
        let live = self.grants.iter().filter(|grant| !grant.is_lost());
        let held = live
            .map(|grant| grant.terms.mode)
            .filter(|held| *held == mode);
        let leaving = self
            .departures
            .iter()
            .filter(|d| d.is_prompt())
            .map(|d| d.mode);
        if !mode.admits(held.clone()) {
            Some(LocalObstacle::Holder)
        } else if !mode.admits(held.chain(leaving)) {
            Some(LocalObstacle::Departure)
        } else {
            None
        }
    }

    /// Why those who wait cannot have the key now, if that is known.
    fn obstacle(&self) -> Option<Failure> {
        match &self.bid {
            Some(bid) => bid.obstacle(),
            None => (self.local_obstacle() == Some(LocalObstacle::Holder)).then_some(Failure::Busy),
        }
    }

    /// A caller whose wait is over is refused once the reason is known, so that a store's silence
    /// is never taken for `Busy`, and a caller that does not wait at all still gets its one try.
    fn refuse_overdue(&mut self, fx: &mut Effects) {
        let (due, now) = (self.waiters.due(), fx.now);
        if due > now {
            return;
        }
        let (failure, grace) = match self.obstacle() {
            Some(failure) => (failure, Duration::ZERO),
            None if due + STORE_TIMEOUT > now => return,
            None => (
                Failure::Store(StoreError::timed_out(STORE_TIMEOUT)),
                STORE_TIMEOUT,
            ),
        };
        self.waiters
            .refuse(|claim| claim.intent.deadline + grace <= now, &failure, fx);
    }
}
