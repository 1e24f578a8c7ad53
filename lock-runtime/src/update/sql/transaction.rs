//! One call's transactions, one for each attempt.

use std::hash::{DefaultHasher, Hash, Hasher};

use sqlx::Pool;

use super::SqlDatabase;
use super::commit::commit;
use super::history::History;
use super::link::Link;
use crate::update::UpdateError;
use crate::update::attempt::{Failure, NoDatabase, Session, Target};
use crate::update::request::{Isolation, Update};

pub struct Transaction<DB: SqlDatabase> {
    pub(super) pool: Pool<DB>,
    pub(super) isolation: Isolation,
    /// Held only during an attempt, so that a pause keeps no connection from others.
    link: Option<Link<DB>>,
    pub(super) history: History,
}

impl<DB: SqlDatabase> Target for DB {
    type Session = Transaction<DB>;
}

#[doc(hidden)]
impl Update<NoDatabase> {
    pub fn db<DB: SqlDatabase>(self, pool: &Pool<DB>, isolation: Isolation) -> Update<DB> {
        let session = Transaction {
            pool: pool.clone(),
            isolation,
            link: None,
            history: History::default(),
        };
        Update {
            session,
            options: self.options,
        }
    }
}

/// The body runs only between a successful `begin` and the attempt's end.
const OPEN: &str = "an attempt has a connection";

impl<DB: SqlDatabase> Transaction<DB> {
    pub(super) fn link(&mut self) -> &mut Link<DB> {
        self.parts().0
    }

    pub(super) fn parts(&mut self) -> (&mut Link<DB>, &mut History) {
        (self.link.as_mut().expect(OPEN), &mut self.history)
    }
}

impl<DB: SqlDatabase> Session for Transaction<DB> {
    fn database(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        (DB::NAME, DB::address(&self.pool.connect_options())).hash(&mut hasher);
        Some(hasher.finish())
    }

    async fn begin(&mut self, attempt: u32) -> Result<(), Failure> {
        self.history.start_attempt();
        // This future is large, and would be copied with every one around it.
        let connection = Box::pin(self.pool.acquire()).await;
        let connection = connection.map_err(Failure::from_driver::<DB>)?;
        let link = self.link.insert(Link::new(connection));
        let begun = DB::begin(link, self.isolation, attempt).await;
        begun.map_err(Failure::from_driver::<DB>)
    }

    async fn commit(&mut self, stacked: usize) -> Result<(), Failure> {
        if self.history.unfinished_checks > 0 {
            return Err(Failure::Final(UpdateError::database(
                "a write or a fence on `tx` was dropped before its outcome was known; \
                 await it, or return an error",
            )));
        }
        let prepared = self.link().prepare_commit().await;
        prepared.map_err(Failure::from_driver::<DB>)?;
        commit(self.link.take().expect(OPEN), stacked).await
    }

    async fn roll_back(&mut self) -> Result<(), UpdateError> {
        let Some(mut link) = self.link.take() else {
            return Ok(());
        };
        let may_have_stored = link.was_exposed && !DB::is_open(&mut link).await.unwrap_or(false);
        link.abandon().await;
        if may_have_stored {
            let reason = "the transaction ended on `tx.connection()`, which was taken while a \
                          dropped query was still running, so later writes may be stored";
            let reason = reason.to_owned();
            return Err(UpdateError::CommitUnknown { reason });
        }
        Ok(())
    }
}
