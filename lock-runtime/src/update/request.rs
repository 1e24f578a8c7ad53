//! An update's options, and its turn among the callers with the same key.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::attempt::{NoDatabase, Session, Target};
use super::retry::{Attempts, Limits};
use super::{UpdateError, nesting, observe};
use crate::client::turns;
use crate::observe::{Origin, Site};
use crate::{LockRequest, OnLost};

#[doc(hidden)]
pub struct Update<DB: Target> {
    pub(super) session: DB::Session,
    pub(super) terms: Terms,
}

pub(super) struct Terms {
    site: &'static Site,
    stacked: usize,
    limits: Limits,
    /// A hash, so that any text will do as a key. Keys that collide only share their turns.
    turn: Option<u64>,
}

#[derive(Clone, Copy)]
#[doc(hidden)]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Update<NoDatabase> {
    /// `stacked` counts the lock attributes on the same function.
    pub fn new(site: &'static Site, stacked: usize) -> Self {
        let terms = Terms {
            site,
            stacked,
            limits: Limits::default(),
            turn: None,
        };
        Self {
            session: NoDatabase,
            terms,
        }
    }

    #[cfg(not(any(feature = "sqlite", feature = "postgres", feature = "mysql")))]
    pub fn db<P: NoDriver>(self, _: &P, _: Isolation) -> Self {
        self
    }
}

#[cfg(not(any(feature = "sqlite", feature = "postgres", feature = "mysql")))]
#[diagnostic::on_unimplemented(
    message = "`db` needs the `postgres`, `mysql` or `sqlite` feature of lock-runtime"
)]
pub trait NoDriver {}

#[doc(hidden)]
impl<DB: Target> Update<DB> {
    /// The first attempt is made whatever the count.
    pub fn attempts(mut self, count: impl TryInto<i128>) -> Self {
        self.terms.limits.attempts = count.try_into().unwrap_or(i128::MAX);
        self
    }

    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.terms.limits.timeout = timeout;
        self
    }

    pub fn key(mut self, key: impl Display) -> Self {
        let mut hasher = DefaultHasher::new();
        key.to_string().hash(&mut hasher);
        self.terms.turn = Some(hasher.finish());
        self
    }

    /// Runs `retry_loop` in the caller's turn. The loop is the macro's, because a body that is
    /// passed as an `AsyncFnMut` cannot have a future that is known to be `Send`.
    pub async fn run<T, F>(
        self,
        retry_loop: impl FnOnce(Attempts<DB>) -> F,
    ) -> Result<T, UpdateError>
    where
        F: Future<Output = Result<T, UpdateError>>,
    {
        let Terms {
            site,
            stacked,
            limits,
            turn,
        } = self.terms;
        let database = self.session.database();
        let stacked = stacked + usize::from(turn.is_some());
        let attempts = Attempts::new(self.session, *site, stacked, limits);
        // Each wrapper, here and in a lock around this, would hold another copy of the future.
        let work = Box::pin(retry_loop(attempts));
        let work = nesting::enter(database, site.function, work)?;
        let Some(turn) = turn else {
            return work.await;
        };

        // A turn only saves collisions, so nothing is stopped for its sake.
        let turn = LockRequest::new(Origin::Attribute(site), [turn]).locks(turns());
        let turn = turn.wait(limits.timeout).on_lost(OnLost::Finish);
        Box::pin(turn.run(work)).await.unwrap_or_else(|_| {
            let reason = format!(
                "other callers with the same key kept their turns for {:?}",
                limits.timeout
            );
            observe::gave_up(*site, 0, &reason);
            Err(UpdateError::Conflict {
                attempts: 0,
                reason,
            })
        })
    }
}
