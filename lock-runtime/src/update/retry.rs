//! What happens before and after each run of the body.

use std::time::{Duration, Instant};

use super::attempt::{Attempt, Failure, Session, Target};
use super::{UpdateError, observe};
use crate::backoff::Backoff;
use crate::call::is_any_lost;
use crate::engine::IoThread;
use crate::observe::Site;

const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(1),
    // Low, so that a caller who has lost often still tries about as often as a new one.
    longest: Duration::from_millis(50),
};

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub attempts: i128,
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            attempts: u32::MAX.into(),
            timeout: Duration::from_secs(10),
        }
    }
}

impl Limits {
    /// The pause before the next attempt, if there may be one.
    fn pause_after(self, attempts: u32, elapsed: Duration) -> Option<Duration> {
        let left = self.timeout.saturating_sub(elapsed);
        let may_go_on = i128::from(attempts) < self.attempts && !left.is_zero();
        may_go_on.then(|| BACKOFF.pause(attempts, &mut fastrand::Rng::new()).min(left))
    }
}

pub struct Attempts<DB: Target> {
    current: Attempt<DB>,
    site: Site,
    stacked: usize,
    limits: Limits,
    started: Instant,
}

impl<DB: Target> Attempts<DB> {
    pub(super) fn new(session: DB::Session, site: Site, stacked: usize, limits: Limits) -> Self {
        Self {
            current: Attempt {
                number: 0,
                failure: None,
                session,
            },
            site,
            stacked,
            limits,
            started: Instant::now(),
        }
    }

    /// Opens the next attempt.
    pub async fn begin(&mut self) -> Result<&mut Attempt<DB>, UpdateError> {
        loop {
            self.current.number = self.current.number.saturating_add(1);
            match self.current.session.begin(self.current.number).await {
                Ok(()) => return Ok(&mut self.current),
                Err(failure) => self.recover(failure).await?,
            }
        }
    }

    /// Commits or rolls back, and says whether the body's result is the call's.
    pub async fn finish(&mut self, body_succeeded: bool) -> Result<bool, UpdateError> {
        let failure = match self.current.failure.take() {
            None if body_succeeded => match self.current.session.commit(self.stacked).await {
                Ok(()) => return Ok(true),
                Err(failure) => failure,
            },
            Some(conflict @ Failure::Conflict(_)) => conflict,
            Some(swallowed) if body_succeeded => swallowed,
            None | Some(Failure::Final(_)) => {
                self.current.session.roll_back().await?;
                return Ok(true);
            }
        };
        self.recover(failure).await.map(|()| false)
    }

    /// Rolls back, and waits until it is time for another attempt.
    async fn recover(&mut self, failure: Failure) -> Result<(), UpdateError> {
        self.current.session.roll_back().await?;
        let attempts = self.current.number;
        let reason = match failure {
            Failure::Conflict(reason) => reason,
            Failure::Final(error) => return Err(error),
        };
        observe::conflict(self.site, attempts, &reason);
        let pause = self.limits.pause_after(attempts, self.started.elapsed());
        // A plain function around this cannot be cancelled, but need not go on without its lock.
        let Some(pause) = pause.filter(|_| !is_any_lost()) else {
            observe::gave_up(self.site, attempts, &reason);
            return Err(UpdateError::Conflict { attempts, reason });
        };
        observe::retry(self.site, pause);
        sleep(pause).await
    }
}

/// A pause on any executor, since an update without a database needs no Tokio runtime.
pub(super) async fn sleep(length: Duration) -> Result<(), UpdateError> {
    let io = IoThread::get().map_err(UpdateError::database)?;
    io.sleep(length).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_limit_ends_the_retries() {
        let timeout = Duration::from_secs(1);
        let limits = Limits {
            attempts: 9,
            timeout,
        };
        let left = Duration::from_millis(3);
        assert_eq!(limits.pause_after(8, timeout - left), Some(left));
        assert_eq!(limits.pause_after(9, Duration::ZERO), None);
        assert_eq!(limits.pause_after(1, timeout), None);
    }
}
