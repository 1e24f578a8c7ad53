//! A process's one waiting entry for a key, which stands for all of its callers.

use std::sync::Arc;
use std::time::Duration;

use super::effects::{Effects, unexpected};
use super::terms::{certain_until, retry_pause};
use super::{Claim, Terms};
use crate::clock::{Moment, Nanos};
use crate::error::Failure;
use crate::store::{Answer, IfBusy, Owner, Reply, StoreError, StoreToken, Wakeup};

/// Keeps the entry alive, and makes up for a missed wake-up.
const HEARTBEAT: Duration = Duration::from_millis(250);
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(50);

/// At most one of a bid's requests is in flight, so its withdrawal cannot overtake its acquire.
pub(super) struct Bid {
    pub owner: Owner,
    pub terms: Terms,
    since: Moment,
    state: State,
    /// Whether the store may have an entry for this owner.
    placed: bool,
    failures: u32,
    /// Whether a request has failed, and so may yet arrive after a later one.
    strays: bool,
    /// What the last answer means for a caller whose wait is over.
    outlook: Option<Failure>,
}

#[derive(Clone, Copy)]
enum State {
    Due(Moment),
    /// `outdated`: something has happened that the coming answer may not know of.
    Asking {
        outdated: bool,
    },
}

/// A grant that came in time.
#[derive(Clone, Copy)]
pub(super) struct Won {
    pub token: StoreToken,
    pub sent: Moment,
    pub lease: Nanos,
}

impl Won {
    pub fn in_time(reply: Option<Reply>, sent: Moment, now: Moment) -> Option<Self> {
        let Reply::Granted { token, lease } = reply? else {
            return None;
        };
        let lease = lease.into();
        (certain_until(sent, lease) > now).then_some(Self { token, sent, lease })
    }
}

impl Bid {
    pub fn new(terms: Terms, fx: &mut Effects) -> Self {
        Self {
            owner: fx.new_owner(),
            terms,
            since: fx.now,
            state: State::Due(fx.now),
            placed: false,
            failures: 0,
            strays: false,
            outlook: None,
        }
    }

    pub fn due(&self) -> Moment {
        match self.state {
            State::Due(due) => due,
            State::Asking { .. } => Moment::NEVER,
        }
    }

    pub fn is_asking(&self) -> bool {
        matches!(self.state, State::Asking { .. })
    }

    pub fn is_placed(&self) -> bool {
        self.placed
    }

    /// Whether the entry, and so the process's place in the queue, can serve these terms too.
    /// A stray request must not be able to set a shorter lease than the holder counts on.
    pub fn suits(&self, terms: &Terms) -> bool {
        (self.terms.mode, self.terms.at_least) == (terms.mode, terms.at_least)
            && (!self.strays || self.terms.ttl == terms.ttl)
    }

    /// Why the key cannot be had now, if that is known.
    pub fn obstacle(&self) -> Option<Failure> {
        self.outlook.clone().filter(|_| !self.is_asking())
    }

    /// Asks again without delay.
    pub fn hurry(&mut self) {
        self.state = match self.state {
            State::Due(_) => State::Due(Moment::PAST),
            State::Asking { .. } => State::Asking { outdated: true },
        };
    }

    pub fn ask(&mut self, key: &Arc<str>, head: &Claim, fx: &mut Effects) {
        let if_busy = if self.placed || head.intent.deadline > fx.now {
            self.placed = true;
            IfBusy::Queue
        } else {
            IfBusy::Leave
        };
        self.terms = head.intent.terms;
        self.state = State::Asking { outdated: false };
        fx.send(key, self.owner, head.intent.acquire(if_busy));
    }

    /// Takes in an answer. If the line has no use for a grant, the bid goes on as before.
    pub fn answered(
        &mut self,
        answer: Answer,
        sent: Moment,
        now: Moment,
    ) -> Result<Option<Won>, StoreError> {
        let outdated = matches!(self.state, State::Asking { outdated: true });
        (self.state, self.outlook) = (State::Due(now), None);
        if let Some(won) = Won::in_time(answer.as_ref().ok().copied(), sent, now) {
            (self.placed, self.failures) = (true, 0);
            return Ok(Some(won));
        }
        let error = match answer {
            Ok(Reply::Busy { expires_in, wakeup }) => {
                self.failures = 0;
                if !outdated {
                    // Without an entry there is no place in the queue, and no wake-up to wait for.
                    let pause = match self.placed {
                        true => poll_pause(wakeup, now - self.since, now - sent, expires_in),
                        false => Duration::ZERO,
                    };
                    (self.state, self.outlook) = (State::Due(now + pause), Some(Failure::Busy));
                }
                return Ok(None);
            }
            Ok(Reply::Granted { lease, .. }) => StoreError::unavailable(format!(
                "the grant took {:?} to arrive, and its lease of {lease:?} was over by then",
                now - sent
            )),
            Ok(reply) => unexpected(reply),
            Err(error) => error,
        };
        (self.placed, self.strays) = (true, true);
        self.failures = self.failures.saturating_add(1);
        let pause = retry_pause(self.failures);
        self.state = State::Due(now + pause);
        self.outlook = (!pause.is_zero()).then(|| Failure::Store(error.clone()));
        Err(error)
    }
}

/// Without wake-ups, polling adds little to the time already waited. Slow answers slow it down, so
/// that polls do not feed an overload.
fn poll_pause(
    wakeup: Wakeup,
    waited: Duration,
    round_trip: Duration,
    expires_in: Option<Duration>,
) -> Duration {
    let pause = match wakeup {
        Wakeup::Pushed => HEARTBEAT,
        Wakeup::Polled => LONGEST_POLL.min(waited / 16).max(round_trip.min(HEARTBEAT)),
    };
    pause.min(expires_in.unwrap_or(pause)).max(SHORTEST_POLL)
}
