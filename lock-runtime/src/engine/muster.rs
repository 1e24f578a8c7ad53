//! When a batch waits a moment for the callers who are about to ask.
//!
//! Callers that were answered together and call again at once come back one by one. If the first
//! left without the rest, each would wait out the others' round trips as well as its own. So where
//! they have lately all been back within one round trip, the next batch waits for them that long at
//! most. Callers that work or pause between requests build no such record, and are sent at once.

use super::streak::Streak;
use crate::clock::{Moment, Nanos};

/// The longest that a batch waits, however distant the server.
const LONGEST: Nanos = Nanos(400_000);

#[derive(Default)]
pub(super) struct Muster {
    /// How many of the callers last answered have not asked again.
    missing: usize,
    until: Moment,
    all_came: Streak,
}

impl Muster {
    pub fn answered(&mut self, callers: usize, sent: Moment, now: Moment) {
        if self.missing > 0 && self.until <= now {
            self.all_came.note(false);
            self.missing = 0;
        }
        self.missing += callers;
        self.until = now + LONGEST.min((now - sent).into());
    }

    pub fn asked(&mut self, now: Moment) {
        if self.missing > 0 {
            self.missing -= 1;
            if self.missing == 0 {
                self.all_came.note(now < self.until);
            }
        }
    }

    /// Whether they have lately all come back in time.
    pub fn is_worthwhile(&self) -> bool {
        self.all_came.holds()
    }

    /// Until when the missing callers are expected, if any are.
    pub fn until(&self) -> Option<Moment> {
        (self.missing > 0).then_some(self.until)
    }
}
