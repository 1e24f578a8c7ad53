//! Every key that a backend holds or awaits, and the timer of each.
//!
//! The table does no I/O and reads no clock. It is given events and the time, and leaves requests
//! and wake-ups in its [`Effects`], so a test can play any interleaving against it. Only the memory
//! store is ever asked directly.

use std::sync::Arc;

use super::effects::Effects;
use super::line::Line;
use super::lines::{Lines, Place};
use super::{Claim, Ending};
use crate::clock::Moment;
use crate::error::Failure;
use crate::store::{Answer, Request, STORE_TIMEOUT};

/// The most lines that one tick serves, so that callers are not kept from the table for long.
const LINES_PER_TICK: usize = 512;

pub(super) struct Table {
    pub effects: Effects,
    lines: Lines,
    admission: Admission,
}

/// Who may still wait for a lock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Admission {
    All,
    /// Calls from a body that shutdown lets finish.
    Nested,
    None,
}

impl Admission {
    fn lets_in(self, claim: &Claim) -> bool {
        self == Self::All || (self == Self::Nested && claim.intent.nested)
    }
}

impl Table {
    pub fn new(effects: Effects) -> Self {
        Self {
            effects,
            lines: Lines::default(),
            admission: Admission::All,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn knows(&self, key: &str) -> bool {
        self.lines.find(key).is_some()
    }

    pub fn is_active(&self, awaited: impl Fn(&Claim) -> bool) -> bool {
        self.lines.iter().any(|(_, line)| line.is_active(&awaited))
    }

    #[inline]
    pub fn due(&self) -> Moment {
        self.lines.due()
    }

    #[inline]
    pub fn enter(&mut self, claim: &Arc<Claim>) {
        if !self.admission.lets_in(claim) {
            return claim.refuse(Failure::Closed);
        }
        let place = self.lines.find_or_open(&claim.key);
        self.update_at(place, |line, fx| line.enter(claim, fx));
    }

    #[inline]
    pub fn end(&mut self, claim: &Arc<Claim>, ending: Ending) {
        claim.end_lease();
        if !self.update(&claim.key, |line, fx| line.end(claim, ending, fx)) {
            claim.report_release(Ok(()));
        }
        self.effects.announce(claim);
    }

    pub fn limit(&mut self, claim: &Arc<Claim>, limit: Moment) {
        self.update(&claim.key, |line, fx| line.limit(claim, limit, fx));
    }

    pub fn answered(&mut self, request: &Request, answer: Answer, sent: Moment) {
        self.update(&request.key, |line, fx| {
            line.answered(request, answer, sent, fx)
        });
    }

    pub fn stalled(&mut self, request: &Request) {
        let place = self.lines.find(&request.key);
        if place.is_some_and(|place| self.lines.get_mut(place).1.take_resend(request)) {
            self.effects.requests.push(request.clone());
        }
    }

    pub fn wake(&mut self, key: &str) {
        self.update(key, |line, _| line.wake());
    }

    pub fn reconnected(&mut self) {
        self.update_all(|line, _| {
            line.wake();
            line.renew_now();
        });
    }

    /// Turns callers away, now and from now on, except those that a holder waits for.
    pub fn close(&mut self) {
        self.restrict(Admission::Nested);
    }

    pub fn stop_holders(&mut self) {
        self.restrict(Admission::None);
        self.update_all(Line::stop_holders);
    }

    pub fn tick(&mut self) {
        for _ in 0..LINES_PER_TICK {
            let Some(place) = self.lines.pop_due(self.effects.now) else {
                break;
            };
            self.update_at(place, |_, _| ());
        }
    }

    fn restrict(&mut self, admission: Admission) {
        let admission = self.admission.max(admission);
        self.admission = admission;
        self.update_all(|line, fx| line.turn_away(|claim| !admission.lets_in(claim), fx));
    }

    fn update_all(&mut self, event: impl Fn(&mut Line, &mut Effects)) {
        let keys = self.lines.iter().map(|(key, _)| Arc::clone(key));
        for key in keys.collect::<Vec<_>>() {
            self.update(&key, &event);
        }
    }

    /// Applies an event to a key's line, and returns whether there was one.
    #[inline]
    fn update(&mut self, key: &str, event: impl FnOnce(&mut Line, &mut Effects)) -> bool {
        let place = self.lines.find(key);
        place.map(|place| self.update_at(place, event)).is_some()
    }

    #[inline]
    fn update_at(&mut self, place: Place, event: impl FnOnce(&mut Line, &mut Effects)) {
        let (key, line) = self.lines.get_mut(place);
        event(line, &mut self.effects);
        let due = line.advance(key, &mut self.effects);
        if line.is_empty() {
            self.lines.close(place);
        } else if self.lines.is_late(place, due) {
            // No later than a release could need it, so that one timer serves many short calls.
            self.lines
                .set_timer(place, due.min(self.effects.now + STORE_TIMEOUT));
        }
    }
}
