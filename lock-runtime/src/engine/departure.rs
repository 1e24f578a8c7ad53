//! An entry on its way out of the store.

use std::sync::Arc;

use super::effects::{Effects, unexpected};
use super::terms::retry_pause;
use super::{Claim, Terms};
use crate::clock::Moment;
use crate::store::{Answer, Mode, Operation, Owner, Reply, STORE_TIMEOUT, StoreError};

/// A release or withdrawal, retried until it is answered or the entry must have expired.
pub(super) struct Departure {
    pub owner: Owner,
    pub mode: Mode,
    operation: Operation,
    /// `None` while a request is in flight.
    retry_at: Option<Moment>,
    failures: u32,
    resent: bool,
    /// Until when callers wait for the outcome. `None` once they have been told.
    report_by: Option<Moment>,
    caller: Option<Arc<Claim>>,
    expired_by: Moment,
}

impl Departure {
    pub fn new(
        owner: Owner,
        terms: &Terms,
        operation: Operation,
        caller: Option<Arc<Claim>>,
        now: Moment,
    ) -> Self {
        Self {
            owner,
            mode: terms.mode,
            operation,
            retry_at: Some(now),
            failures: 0,
            resent: false,
            report_by: Some(now + STORE_TIMEOUT),
            caller,
            expired_by: now + terms.lease().max(terms.at_least).max(STORE_TIMEOUT.into()),
        }
    }

    /// Whether the entry can still be expected to go at any moment.
    pub fn is_prompt(&self) -> bool {
        self.report_by.is_some()
    }

    /// Only once, so that a release that hangs cannot take up every connection.
    pub fn take_resend(&mut self) -> bool {
        !std::mem::replace(&mut self.resent, true)
    }

    pub fn due(&self) -> Moment {
        let times = self.retry_at.into_iter().chain(self.report_by);
        times.min().unwrap_or(Moment::NEVER)
    }

    /// Does what is due.
    pub fn advance(&mut self, key: &Arc<str>, fx: &mut Effects) {
        if self.retry_at.take_if(|due| *due <= fx.now).is_some() {
            fx.send(key, self.owner, self.operation);
        }
        if self.report_by.is_some_and(|due| due <= fx.now) {
            self.report(key, Err(StoreError::timed_out(STORE_TIMEOUT)), fx);
        }
    }

    /// Takes in an answer, and returns whether the departure is over.
    pub fn answered(&mut self, key: &str, answer: Answer, fx: &mut Effects) -> bool {
        let error = match answer {
            Ok(Reply::Released) => {
                self.report(key, Ok(()), fx);
                return true;
            }
            Ok(reply) => unexpected(reply),
            Err(error) => error,
        };
        self.failures = self.failures.saturating_add(1);
        let pause = retry_pause(self.failures);
        self.retry_at = Some(fx.now + pause);
        if !pause.is_zero() {
            self.report(key, Err(error), fx);
        }
        !self.is_prompt() && self.expired_by <= fx.now
    }

    fn report(&mut self, key: &str, outcome: Result<(), StoreError>, fx: &mut Effects) {
        self.report_by = None;
        let Some(claim) = self.caller.take() else {
            return;
        };
        if let Err(error) = &outcome {
            tracing::warn!(backend = &*fx.backend, key, %error, "release failed; retrying");
        }
        claim.report_release(outcome);
        fx.announce(&claim);
    }
}
