//! An entry on its way into the store, and one on its way out. Both are retried after errors.

use std::sync::Arc;
use std::time::Duration;

use super::effects::Context;
use super::terms::local_deadline;
use super::{Terms, Waiter};
use crate::clock::Moment;
use crate::error::ErrorKind;
use crate::observe::LogEvent;
use crate::store::{
    Acquire, Answer, IfBusy, Mode, Operation, Owner, Reply, STORE_TIMEOUT, StoreError, StoreToken,
    Wakeup,
};

/// Asking this often keeps a waiting entry alive, and makes up for a missed wake-up.
const HEARTBEAT: Duration = Duration::from_millis(250);
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(50);

/// The one entry in the store's queue that stands for all of this process's waiters on a key.
///
/// At most one of its requests is in flight, so its withdrawal cannot overtake its acquire.
pub(super) struct PendingAcquire {
    pub owner: Owner,
    /// Those of the last request.
    pub terms: Terms,
    /// When to ask next. `None` while a request is in flight.
    pub ask_at: Option<Moment>,
    pub entry: InStore,
    /// The store's error, if the last answer was one.
    pub error: Option<StoreError>,
    since: Moment,
    if_busy: IfBusy,
    /// Something has happened that the answer in flight may not know of.
    is_outdated: bool,
    /// What the last answer means for a caller whose wait is over.
    refusal: Option<ErrorKind>,
    failures: u32,
}

/// What the store may have for an owner. After an error we assume the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum InStore {
    Nothing,
    Waiting,
    /// A grant found no caller, or a request that failed may be granted all the same.
    Holding,
}

impl PendingAcquire {
    pub fn new(terms: Terms, cx: &mut Context) -> Self {
        Self {
            owner: cx.new_owner(),
            terms,
            ask_at: Some(cx.now),
            entry: InStore::Nothing,
            error: None,
            since: cx.now,
            if_busy: IfBusy::Leave,
            is_outdated: false,
            refusal: None,
            failures: 0,
        }
    }

    /// Whether the entry, and so the process's place in the queue, can serve these terms too.
    /// A hold never gets shorter, so one with another `ttl` could outlast its holder by far.
    pub fn suits(&self, terms: &Terms) -> bool {
        (self.terms.mode, self.terms.at_least) == (terms.mode, terms.at_least)
            && (self.entry != InStore::Holding || self.terms.ttl == terms.ttl)
    }

    /// Why the key cannot be had now, if that is known.
    pub fn refusal(&self) -> Option<ErrorKind> {
        self.ask_at.and_then(|_| self.refusal.clone())
    }

    pub fn ask_again(&mut self) {
        self.ask_at = self.ask_at.map(|_| Moment::PAST);
        self.is_outdated = true;
    }

    pub fn ask(&mut self, Waiter { key, intent, .. }: &Waiter, cx: &mut Context) {
        if self.entry != InStore::Nothing || intent.wait_until > cx.now {
            self.if_busy = IfBusy::Queue;
        }
        (self.terms, self.ask_at, self.is_outdated) = (intent.terms, None, false);
        let acquire = Acquire {
            mode: self.terms.mode,
            lease: self.terms.lease(),
            at_least: self.terms.at_least,
            if_busy: self.if_busy,
            function: intent.origin.site().function,
        };
        cx.send(key, self.owner, Operation::Acquire(acquire));
    }

    pub fn unsent(&mut self) {
        (self.ask_at, self.refusal) = (Some(Moment::PAST), None);
    }

    /// Takes in an answer, and returns the token and the lease of a grant that came in time.
    pub fn answered(
        &mut self,
        answer: Answer,
        sent: Moment,
        cx: &mut Context,
    ) -> Result<Option<(StoreToken, Duration)>, StoreError> {
        let now = cx.now;
        (self.ask_at, self.refusal) = (Some(now), None);
        let error = match answer {
            Ok(Reply::Granted { token, lease }) if local_deadline(sent, lease) > now => {
                (self.entry, self.error, self.failures) = (InStore::Holding, None, 0);
                return Ok(Some((token, lease)));
            }
            Ok(Reply::Busy { expires_in, wakeup }) => {
                (self.error, self.failures) = (None, 0);
                self.refusal = (!self.is_outdated).then_some(ErrorKind::Busy);
                // Without an entry there is no place in the queue, and no wake-up to wait for.
                if self.if_busy == IfBusy::Queue {
                    self.entry = self.entry.max(InStore::Waiting);
                    if !self.is_outdated {
                        let pause = poll_pause(wakeup, now - self.since, now - sent, expires_in);
                        self.ask_at = Some(now + pause);
                    }
                }
                return Ok(None);
            }
            Ok(Reply::Granted { lease, .. }) => StoreError::unavailable(format!(
                "the grant took {:?} to arrive, and its lease of {lease:?} was over by then",
                now - sent
            )),
            Ok(reply) => StoreError::unexpected(reply),
            Err(error) => error,
        };
        // An error that names a cause tells the caller more than a timeout that follows it.
        let cause = self.error.take().filter(|_| error.is_timeout());
        let cause = self.error.insert(cause.unwrap_or_else(|| error.clone()));
        let pause = cx.retry_pause(&mut self.failures);
        self.refusal = (!pause.is_zero()).then(|| ErrorKind::Store(cause.clone()));
        (self.entry, self.ask_at) = (InStore::Holding, Some(now + pause));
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

/// A release or a withdrawal, retried until it is answered or the entry must have expired.
pub(super) struct PendingRelease {
    pub owner: Owner,
    pub mode: Mode,
    /// The caller that waits for the outcome, if one does.
    pub caller: Option<Arc<Waiter>>,
    /// A stalled release is sent again only once, or one that hangs could take up every connection.
    pub was_resent: bool,
    operation: Operation,
    /// `None` while a request is in flight.
    send_at: Option<Moment>,
    /// Until when callers wait for the outcome. `None` once they have been told.
    report_by: Option<Moment>,
    expired_by: Moment,
    failures: u32,
}

impl PendingRelease {
    pub fn new(owner: Owner, terms: &Terms, operation: Operation, now: Moment) -> Self {
        Self {
            owner,
            mode: terms.mode,
            caller: None,
            was_resent: false,
            operation,
            send_at: Some(now),
            report_by: Some(now + STORE_TIMEOUT),
            expired_by: now + terms.lease().max(terms.at_least).max(STORE_TIMEOUT),
            failures: 0,
        }
    }

    /// Whether the entry can still be expected to go at any moment.
    pub fn is_expected_soon(&self) -> bool {
        self.report_by.is_some()
    }

    /// Does what is due, and returns when something next will be.
    pub fn advance(&mut self, key: &Arc<str>, cx: &mut Context) -> Moment {
        if self.send_at.take_if(|due| *due <= cx.now).is_some() {
            cx.send(key, self.owner, self.operation);
        }
        if self.report_by.is_some_and(|due| due <= cx.now) {
            self.report(Err(StoreError::timed_out(STORE_TIMEOUT)), cx);
        }
        let times = self.send_at.into_iter().chain(self.report_by);
        times.min().unwrap_or(Moment::NEVER)
    }

    /// Takes in an answer, and returns whether nothing is left to do.
    pub fn answered(&mut self, answer: Answer, cx: &mut Context) -> bool {
        let error = match answer {
            Ok(Reply::Released) => {
                self.report(Ok(()), cx);
                return true;
            }
            Ok(reply) => StoreError::unexpected(reply),
            Err(error) => error,
        };
        let pause = cx.retry_pause(&mut self.failures);
        self.send_at = Some(cx.now + pause);
        if !pause.is_zero() {
            self.report(Err(error), cx);
        }
        !self.is_expected_soon() && self.expired_by <= cx.now
    }

    pub fn report(&mut self, outcome: Result<(), StoreError>, cx: &mut Context) {
        self.report_by = None;
        if let Some(caller) = self.caller.take() {
            if let Err(error) = &outcome {
                cx.log(&caller, LogEvent::ReleaseFailed(error.clone()));
            }
            cx.tell(&caller, |status| status.release = Some(outcome));
        }
    }
}
